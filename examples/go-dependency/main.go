package main

import (
	"fmt"
	"net/http"

	"github.com/dustin/go-humanize"
)

// Handler is the entry point.
func Handler(w http.ResponseWriter, _ *http.Request) {
	fmt.Fprintln(w, humanize.Comma(1234567))
}
