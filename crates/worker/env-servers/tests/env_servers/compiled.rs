//! The go and binary environments.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use meitner_env_servers::Kind::{Binary, Go};

use crate::contract;
use crate::harness::{Server, build, folder};

const GO_SOURCE: &str = r#"package main

import ("context"; "fmt"; "io"; "log"; "net/http"; "os")

var Mux = http.NewServeMux()
var Limit = 3

func init() {
	if os.Getenv("BREAK") != "" { panic("broken init") }
	Mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "mux") })
}

func Handler(w http.ResponseWriter, r *http.Request) {
	log.Print("called")
	body, _ := io.ReadAll(r.Body)
	fmt.Fprintf(w, "%s %s %s", r.Method, r.URL.Path, body)
}

func WithContext(_ context.Context, w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "context") }

func main() { panic("the user's main ran") }
"#;

/// One test, so that an empty build cache is filled once.
#[test]
fn go_builds_a_program_that_serves_any_exported_handler() {
    let source = folder(&[("source", &format!("\u{feff}{GO_SOURCE}").replace('\n', "\r\n"))]);
    let built = build(Go, &source.path().join("source")).unwrap();
    let program = built.path().join("out");
    Server::with_package(Go, built.path(), "Mux").get("/").expect(200, "mux");
    Server::with_package(Go, &program, "WithContext").get("/").expect(200, "context");
    let broken = Server::start_with(Go, |launch| launch.env.push(("BREAK".into(), "1".into())));
    broken.load(&program, "Handler").mentions(500, "panic: broken init");

    fs::set_permissions(&program, Permissions::from_mode(0o600)).unwrap();
    let server = Server::start(Go);
    server.load(source.path(), "Handler").mentions(500, "--src");
    server.load(&program, "Limit").mentions(500, "it has: Handler, Mux, WithContext");
    server.load(&program, "").expect(200, "");
    contract::check(server);

    let log = build(Go, folder(&[("a.go", "package other")]).path()).unwrap_err();
    assert!(log.contains("make it package main"), "{log}");
}

#[test]
fn a_script_gets_headers_and_its_exit_status_counts() {
    let package = folder(&[("bin/run", "[ $REQUEST_URI = / ] && echo \"<html>$HTTP_X_FISSION_PARAMS_ID\"")]);
    Server::start(Binary).load(package.path(), "").mentions(500, "--entrypoint");
    let server = Server::with_package(Binary, package.path(), "bin/run");
    server.get("/").expect(200, "<html>7\n").has("text/html");
    server.get("/other").mentions(500, "exit status: 1");
}

#[test]
fn build_sh_runs_and_its_failure_fails_the_build() {
    let source = folder(&[("build.sh", "\u{feff}#!/bin/sh\r\necho 'echo made' >run\r\n")]);
    let built = build(Binary, source.path()).unwrap();
    Server::with_package(Binary, &built.path().join("out"), "run").get("/").expect(200, "made\n");
    let log = build(Binary, folder(&[("build.sh", "echo oops; exit 3")]).path()).unwrap_err();
    assert!(log.contains("oops") && log.contains("status 3"), "{log}");
}
