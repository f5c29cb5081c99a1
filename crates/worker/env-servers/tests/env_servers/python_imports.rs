//! The names under which a Python function's code is imported, also by its child processes.

use meitner_env_servers::Kind::{Python, PythonFastapi};

use crate::harness::{Server, folder, install_libraries};

#[test]
fn process_pools_work_with_every_start_method() {
    let code = "import multiprocessing
from concurrent.futures import ProcessPoolExecutor
def square(number): return number * number
def run(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(square, 3).result()
def main(*_): return [run(method) for method in ('fork', 'spawn', 'forkserver')]";
    let package = folder(&[("main.py", code), ("token.py", code), ("deployarchive", code)]);
    install_libraries(PythonFastapi);
    for kind in [Python, PythonFastapi] {
        for (path, entry_point) in [("deployarchive", ""), ("", ""), ("", "token.main")] {
            Server::with_package(kind, &package.path().join(path), entry_point)
                .get("/")
                .mentions(200, "[9,9,9]");
        }
    }
}

#[test]
fn an_entry_module_may_have_a_name_that_is_taken() {
    let code = "import helper, json, tokenize\ndef main(): return json.dumps(helper.VALUE)";
    let names =
        ["token", "json", "time", "queue", "email/send", "server", "meitner_env", "__main__", "flask"];
    for name in names {
        let package = folder(&[(&format!("{name}.py"), code), ("helper.py", "VALUE = 1")]);
        Server::with_package(Python, package.path(), &format!("{name}.main")).get("/").expect(200, "1");
    }
}

#[test]
fn a_module_that_cannot_be_imported_by_its_name_must_be_renamed() {
    let package = folder(&[
        ("main.py", "from token import make"),
        ("token.py", "def make(): pass"),
        ("requests.py", "import requests\ndef main(): return requests.get"),
    ]);
    Server::start(Python).load(package.path(), "").mentions(500, "rename the package's 'token'");
    Server::start(Python)
        .load(package.path(), "requests.main")
        .mentions(500, "requests.py hides the library");
}

#[test]
fn dependencies_are_found_in_a_folder_that_the_entry_point_names() {
    let package = folder(&[
        (
            "pkg/main.py",
            "import idna, words\nfrom . import click\ndef handler(*_): return [idna.MINE, words.MINE]",
        ),
        // The package's own modules hide no library.
        ("pkg/click.py", "import click\nclick.command"),
        ("pkg/words/__init__.py", "MINE = 1"),
        ("pkg/words-1.dist-info/RECORD", "words/__init__.py,,\n"),
        ("pkg/idna.py", "MINE = 2"),
        ("pkg/idna-1.dist-info/RECORD", "idna.py,,\n"),
    ]);
    for kind in [Python, PythonFastapi] {
        install_libraries(kind);
        Server::with_package(kind, package.path(), "pkg.main.handler").get("/").mentions(200, "[2,1]");
    }
}
