//! Code that comes in one enclosing folder, and zips from other systems.

use std::io::{Cursor, Write};

use meitner_testkit::{Tenant, setup, zip};
use zip::{ZipWriter, write::SimpleFileOptions};

/// Writes the folder `app`, and `app.zip` as Finder makes it.
fn write_app(tenant: &Tenant<'_>, files: &[(&str, &str)]) {
    let mut entries = vec![(".DS_Store".to_owned(), "\0"), ("app/.DS_Store".to_owned(), "\0")];
    for (name, content) in files {
        tenant.platform.setup.write(format!("app/{name}"), content);
        entries.extend([(format!("app/{name}"), *content), (format!("__MACOSX/app/._{name}"), "\0")]);
    }
    let entries: Vec<_> = entries.iter().map(|(name, content)| (name.as_str(), content.as_bytes())).collect();
    tenant.platform.setup.write("app.zip", zip(&entries));
}

async fn each_answers(tenant: &Tenant<'_>, language: &str, cases: &[(&str, &str)]) {
    tenant.environment(language, 0).await;
    let mut wrong = Vec::new();
    for (number, (flags, expected)) in cases.iter().enumerate() {
        let created =
            tenant.cli(&format!("fn create --name f{number} --url /{number} --env {language} {flags}")).await;
        let answer = tenant.call(&format!("/{number}")).await;
        if !created.is_ok() || !answer.is_ok() || answer.body != *expected {
            wrong.push(format!("{flags}: {} {}", answer.body, created.stderr));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn python_in_a_folder() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    let files = [
        ("main.py", "import word\ndef main(): return word.WORD"),
        ("word.py", "WORD = 'inside'"),
        ("part.py", "from . import word\ndef handler(): return 'package ' + word.WORD"),
        ("app.py", "def main(): return 'namesake'"),
        ("inner.sh", "#!/bin/sh\ntest -f word.py && cp -r $SRC_PKG $DEPLOY_PKG"),
        ("outer.sh", "#!/bin/sh\ntest -f app/word.py && cp -r $SRC_PKG/app $DEPLOY_PKG"),
    ];
    write_app(&shop, &files);
    let cases = [
        ("--src app", "inside"),
        ("--src app/", "inside"),
        ("--src app.zip", "inside"),
        ("--deploy app/", "inside"),
        ("--deploy app.zip", "inside"),
        ("--deploy app --entry app.main", "namesake"),
        ("--deploy app --entry app.app.main", "namesake"),
        ("--deploy app --entry app.part.handler", "package inside"),
        ("--src app --entry app.part.handler", "package inside"),
        ("--src app.zip --buildcmd ./inner.sh", "inside"),
        ("--src app.zip --buildcmd ./app/outer.sh", "inside"),
    ];
    each_answers(&shop, "python", &cases).await;
}

#[tokio::test]
async fn node_in_a_folder() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    write_app(&shop, &[("index.js", "module.exports = async () => ({status: 200, body: 'hi'})")]);
    let cases = [
        "--src app",
        "--deploy app.zip",
        "--src app.zip --entry app/index",
        "--deploy app --entry app/index",
    ];
    each_answers(&shop, "node", &cases.map(|flags| (flags, "hi"))).await;
}

#[tokio::test]
async fn scripts_in_a_folder_or_from_windows() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    write_app(&shop, &[("run", "printf given"), ("build.sh", "echo 'printf built' >made")]);
    let mut windows = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in [
        ("app\\build.sh", "\u{feff}#!/bin/sh\r\nset -e\r\n./tools/make.sh\r\ncp -r $SRC_PKG $DEPLOY_PKG\r\n"),
        ("app\\tools\\make.sh", "echo 'printf built' >made\r\n"),
        ("app\\bare", "\u{feff}./build.sh\r\n"),
    ] {
        windows.start_file(name, SimpleFileOptions::default().system(zip::System::Dos)).unwrap();
        windows.write_all(content.as_bytes()).unwrap();
    }
    platform.setup.write("windows.zip", windows.finish().unwrap().into_inner());
    let cases = [
        ("--deploy app --entry run", "given"),
        ("--deploy app.zip --entry app/run", "given"),
        ("--src app --entry made", "built"),
        ("--src app --entry app/run", "given"),
        ("--src windows.zip --buildcmd ./build.sh --entry made", "built"),
        ("--src windows.zip --buildcmd ./bare --entry made", "built"),
    ];
    each_answers(&shop, "binary", &cases).await;
}
