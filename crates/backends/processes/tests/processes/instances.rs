//! Starting and loading.

use std::fs;

use futures::StreamExt;
use meitner_backend::{LogQuery, Reason};
use meitner_processes::{SandboxMode, Settings};
use serde_json::json;

use crate::fixture::{Fixture, call, call_json, claim, environment, find, loaded, quiet, start, until, warm};

const LOOK_AROUND: &str = r#"
import os, socket
def main():
    root = os.environ["MEITNER_ROOT"]
    read = lambda path: open(os.path.join(root, path)).read()
    with open("/dev/stdout", "w") as log:
        print("looked around", file=log)
    return {
        "files": [read(p) for p in ("secrets/shop/db/password", "configs/shop/site/colour", "etc/podinfo/namespace")],
        "name": read("etc/podinfo/name"),
        "code": os.path.relpath(__file__, root),
        "variables": [os.environ.get(name) for name in ("GREETING", "WHERE", "CARGO_MANIFEST_DIR")],
        "localhost": socket.gethostbyname("localhost"),
    }
"#;

pub async fn a_function_sees_its_files_and_variables() {
    look_around(SandboxMode::TrustTenants).await;
}

pub async fn a_function_sees_its_files_and_variables_without_a_sandbox() {
    look_around(SandboxMode::Off).await;
}

async fn look_around(mode: SandboxMode) {
    let fixture = Fixture::new(mode).await;
    let tenant = fixture.processes.functions_of("shop");
    let variables = json!([
        {"name": "GREETING", "value": "hello"},
        {"name": "WHERE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
    ]);
    for (version, code, path) in [
        (1, fixture.file(LOOK_AROUND), "userfunc/user"),
        (3, fixture.zip(&[("main.py", LOOK_AROUND)]), "userfunc/deployarchive/main.py"),
    ] {
        let spec =
            json!({"version": version, "runtime": {"image": "python-env", "container": {"env": variables}}});
        let instance = loaded(&*tenant, spec, code).await;
        let expected = json!({
            "files": ["swordfish", "green", "shop"],
            "name": instance.name(),
            "code": path,
            "variables": ["hello", "shop", null],
            "localhost": "127.0.0.1",
        });
        assert_eq!(call_json(&*instance).await, expected);
        assert_eq!(find(&fixture.data, "password").len(), usize::from(mode == SandboxMode::Off));
        instance.stop().await;
        assert_eq!(find(&fixture.data, "password").len(), 0);
    }
    let log = tenant.logs(LogQuery { function: "hello".to_owned(), tail: 100, follow: false });
    assert_eq!(log.collect::<Vec<_>>().await.iter().filter(|line| line.text == "looked around").count(), 2);
    drop(tenant);
    fixture.until_nothing_is_left().await;
}

pub async fn code_is_unpacked_once_and_changes_stay_private() {
    const SCRIBBLE: &str = r#"
def main():
    with open("/userfunc/deployarchive/lib/notes", "r+") as notes:
        before = notes.read()
        notes.write(" scribble")
    return before
"#;
    let fixture = Fixture::with(SandboxMode::TrustTenants, |settings| settings.idle_code_bytes = 0).await;
    let tenant = fixture.processes.functions_of("shop");
    let code = fixture.zip(&[("main.py", SCRIBBLE), ("lib/notes", "clean")]);
    let first = loaded(&*tenant, json!({}), code.clone()).await;
    assert_eq!([call(&*first).await, call(&*first).await], ["clean", "clean scribble"]);

    fs::remove_file(&code.path).unwrap();
    let second = loaded(&*tenant, json!({}), code).await;
    assert_eq!(call(&*second).await, "clean");
    assert_eq!(find(&fixture.data, "notes").len(), 1);

    drop((first, second));
    let _other = loaded(&*tenant, json!({}), fixture.file("def main(): return ''")).await;
    until(|| find(&fixture.data, "notes").is_empty()).await;
}

pub async fn node_runs_within_a_small_memory_limit() {
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let spec = json!({"runtime": {"image": "node-env"}, "resources": {"limits": {"memory": "128Mi"}}});
    let code = fixture.file(
        "module.exports = async () => ({status: 200, body: await require('fs/promises').readFile('/secrets/shop/db/password', 'utf8')})",
    );
    assert_eq!(call(&*loaded(&*fixture.processes.functions_of("shop"), spec, code).await).await, "swordfish");
}

pub async fn failures_name_their_cause() {
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let tenant = fixture.processes.functions_of("shop");
    let unknown = tenant.check(&environment(json!({"runtime": {"image": "acme/cobol"}}))).unwrap_err();
    assert!(unknown.message.contains("acme/cobol"), "{unknown}");

    let broken =
        json!({"image": "python-env", "container": {"env": [{"name": "PYTHONHASHSEED", "value": "x"}]}});
    let unstarted = warm(&*tenant, json!({"runtime": broken})).await.err().unwrap();
    assert!(
        unstarted.message.contains("code 1") && unstarted.message.contains("PYTHONHASHSEED"),
        "{unstarted}"
    );

    for (code, cause) in [
        (&b"1 / 0"[..], "ZeroDivisionError"),
        (b"import os; print('last words'); os._exit(7)", "exited with code 7\nIts last output:\nlast words"),
        (b"import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
        (b"PK\x03\x04 and no more", "cut off"),
    ] {
        let (instance, claim) = (warm(&*tenant, json!({})).await.unwrap(), claim(fixture.file(code)));
        let problem = instance.load(&claim, quiet()).await.unwrap_err();
        assert!(problem.reason == Reason::LoadFailed && problem.message.contains(cause), "{problem:?}");
        assert_eq!(instance.load(&claim, quiet()).await.unwrap_err().reason, Reason::InstanceLost);
    }

    let dead = warm(&*tenant, json!({})).await.unwrap();
    dead.stop().await;
    assert_eq!(dead.load(&claim(fixture.file("")), quiet()).await.unwrap_err().reason, Reason::InstanceLost);
}

pub async fn with_no_sandbox_to_be_had_the_start_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let stale = folder.path().join("run/stale");
    fs::create_dir_all(&stale).unwrap();
    let settings =
        Settings { supervisor: Some(folder.path().join("absent")), ..Settings::new(folder.path()) };
    let refusal = start(settings).await.err().unwrap().to_string();
    assert!(
        ["cannot protect", "absent", "To allow", "--no-sandbox"].iter().all(|it| refusal.contains(it)),
        "{refusal}"
    );
    assert!(!stale.exists());
}
