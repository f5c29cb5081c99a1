//! Each folder of `examples/`, run as the docs say. The first call is judged.

use std::{fs, os::unix::fs::symlink};

use meitner_testkit::{Platform, setup};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");
const HELLO: &str = "Hello, world!\n";
/// The language, the code, and the answer.
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("binary", "--code examples/binary/hello.sh", HELLO),
    ("go", "--src examples/go/hello.go", HELLO),
    ("go", "--src examples/go-dependency", "1,234,567\n"),
    ("node", "--code examples/node/hello.js", HELLO),
    ("node", "--src examples/node-dependency/", "1.18MB\n"),
    ("python", "--code examples/python/hello.py", HELLO),
    ("python", "--src examples/python-dependency/*", "1,234,567\n"),
    ("python", "--src examples/python-dependency", "1,234,567\n"),
    ("python-fastapi", "--code examples/python-fastapi/hello.py", r#"{"greeting":"Hello, world!"}"#),
];

async fn examples_answer(language: &str) -> Platform {
    let platform = setup!().start().await;
    symlink(FOLDER, platform.setup.work_dir().join("examples")).unwrap();
    let tenant = platform.tenant("shop").await;
    let image = format!("ghcr.io/fission/{language}");
    tenant.cli(&format!("env create --name e --image {image}-env --builder {image}-builder")).await.ok();
    for (number, (_, code, expected)) in EXAMPLES.iter().filter(|it| it.0 == language).enumerate() {
        tenant.cli(&format!("fn create --name f{number} --env e {code} --url /f{number}")).await.ok();
        assert_eq!(tenant.call(&format!("/f{number}")).await.ok(), *expected, "{code}");
    }
    drop(tenant);
    platform
}

#[test]
fn none_is_left_out() {
    for entry in fs::read_dir(FOLDER).unwrap() {
        let name = entry.unwrap().file_name();
        let is_run = EXAMPLES.iter().any(|(_, code, _)| code.split('/').nth(1) == name.to_str());
        assert!(is_run, "add {name:?} to EXAMPLES");
    }
}

#[tokio::test]
async fn binary() {
    examples_answer("binary").await;
}

#[tokio::test]
async fn go() {
    let platform = examples_answer("go").await;
    // Compiling Go's standard library is slow, and the tests of meitner-env-servers can use this result.
    let home = fs::read_dir(platform.setup.data_dir.join("build-caches")).unwrap().flatten();
    for cache in home.map(|home| home.path().join(".cache/go-build/.")).filter(|cache| cache.exists()) {
        let shared = concat!(env!("CARGO_TARGET_TMPDIR"), "/go-cache");
        platform.run("cp", &["-Rn", cache.to_str().unwrap(), shared]).await;
    }
}

#[tokio::test]
async fn node() {
    examples_answer("node").await;
}

#[tokio::test]
async fn python() {
    examples_answer("python").await;
}

#[tokio::test]
async fn python_fastapi() {
    examples_answer("python-fastapi").await;
}
