// Generate turns the package in the current folder into a program that can serve any of its exported
// handlers. Its argument is the import path of the server package.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"os"
)

const mainFile = `package main

import meitnerserver %q

func main() {
	meitnerserver.Serve(map[string]interface{}{
%s	})
}
`

func main() {
	if err := generate(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func generate(serverPath string) error {
	pkg, err := build.ImportDir(".", 0)
	if err != nil {
		return fmt.Errorf("%w: the handler's package must be at the top of the source", err)
	}
	if pkg.Name != "main" {
		return fmt.Errorf("the source is in package %s: make it package main", pkg.Name)
	}
	var symbols bytes.Buffer
	for _, name := range append(pkg.GoFiles, pkg.CgoFiles...) {
		if err := collect(name, &symbols); err != nil {
			return err
		}
	}
	if symbols.Len() == 0 {
		return errors.New("the source exports nothing: add func Handler(w http.ResponseWriter, r *http.Request)")
	}
	return os.WriteFile("meitner_main.go", []byte(fmt.Sprintf(mainFile, serverPath, &symbols)), 0o644)
}

// collect lists a file's exported functions and variables, and renames its main function.
func collect(name string, symbols *bytes.Buffer) error {
	source, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, name, source, 0)
	if err != nil {
		return err
	}
	for _, declaration := range file.Decls {
		switch declaration := declaration.(type) {
		case *ast.FuncDecl:
			id := declaration.Name
			if declaration.Recv != nil || declaration.Type.TypeParams != nil {
				continue
			}
			if id.IsExported() {
				fmt.Fprintf(symbols, "\t\t%q: %s,\n", id.Name, id.Name)
			} else if id.Name == "main" {
				at := positions.PositionFor(id.Pos(), false).Offset
				renamed := string(source[:at]) + "meitnerUnused_" + string(source[at:])
				if err := os.WriteFile(name, []byte(renamed), 0o644); err != nil {
					return err
				}
			}
		case *ast.GenDecl:
			if declaration.Tok == token.VAR {
				collectVariables(declaration, symbols)
			}
		}
	}
	return nil
}

func collectVariables(declaration *ast.GenDecl, symbols *bytes.Buffer) {
	for _, spec := range declaration.Specs {
		for _, id := range spec.(*ast.ValueSpec).Names {
			if id.IsExported() {
				fmt.Fprintf(symbols, "\t\t%q: &%s,\n", id.Name, id.Name)
			}
		}
	}
}
