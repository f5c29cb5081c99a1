package main

import (
	"fmt"
	"net/http"
)

// Handler is the entry point.
func Handler(w http.ResponseWriter, _ *http.Request) {
	fmt.Fprintln(w, "Hello, world!")
}
