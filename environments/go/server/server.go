// Package server is compiled into every Go function. It serves on the socket that the go environment hands
// over. It builds under the function's own go.mod, so it uses no recent language features.
package server

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"reflect"
	"sort"
	"strconv"
	"strings"
	"syscall"
)

// Serve serves the symbol that was named at specialization. Variables are given by address.
func Serve(symbols map[string]interface{}) {
	fmt.Fprintln(os.Stderr, serve(symbols))
	os.Exit(1)
}

func serve(symbols map[string]interface{}) error {
	handler, err := choose(symbols, os.Getenv("MEITNER_HANDLER"))
	if err != nil {
		return err
	}
	socket, err := inherited("MEITNER_LISTENER_FD")
	if err != nil {
		return err
	}
	listener, err := net.FileListener(socket)
	if err != nil {
		return err
	}
	socket.Close()
	lifeline, err := inherited("MEITNER_LIFELINE_FD")
	if err != nil {
		return err
	}
	if _, err := lifeline.Write([]byte{'\n'}); err != nil {
		return err
	}
	go func() {
		// Nothing is ever sent: the read ends when the environment's server does.
		_, _ = lifeline.Read(make([]byte, 1))
		os.Exit(0)
	}()
	return http.Serve(listener, handler)
}

func inherited(variable string) (*os.File, error) {
	descriptor, err := strconv.Atoi(os.Getenv(variable))
	if err != nil {
		return nil, fmt.Errorf("%s is not set: this program runs in Meitner's go environment", variable)
	}
	syscall.CloseOnExec(descriptor)
	return os.NewFile(uintptr(descriptor), variable), nil
}

func choose(symbols map[string]interface{}, name string) (http.Handler, error) {
	if name == "" {
		name = "Handler"
	}
	if handler := asHandler(symbols[name]); handler != nil {
		return handler, nil
	}
	var offered []string
	for other, symbol := range symbols {
		if asHandler(symbol) != nil {
			offered = append(offered, other)
		}
	}
	sort.Strings(offered)
	return nil, fmt.Errorf("the package has no handler %q (it has: %s); set the entry point to an exported "+
		"func(http.ResponseWriter, *http.Request) or http.Handler", name, strings.Join(offered, ", "))
}

func asHandler(symbol interface{}) http.Handler {
	value := reflect.ValueOf(symbol)
	if kind := value.Kind(); (kind == reflect.Ptr || kind == reflect.Func) && value.IsNil() {
		return nil
	}
	switch function := symbol.(type) {
	case http.Handler:
		return function
	case func(http.ResponseWriter, *http.Request):
		return http.HandlerFunc(function)
	case func(context.Context, http.ResponseWriter, *http.Request):
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { function(r.Context(), w, r) })
	}
	if value.Kind() == reflect.Ptr && value.Type().Elem().Kind() != reflect.Struct {
		return asHandler(value.Elem().Interface())
	}
	return nil
}
