//! What code must not be able to do. Every target is a file, listener or process of the test's own.

use std::{
    fs,
    net::TcpListener,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixDatagram, UnixListener},
    },
};

use meitner_dispatch::Address;
use meitner_processes::{Method, SandboxMode, Settings};
use serde_json::{Value, json};

use crate::fixture::{Fixture, call, call_json, find, loaded, start, warm};

pub async fn forbidden_things_fail_only_in_the_sandbox() {
    for open in probe(SandboxMode::Off, &[]).await {
        let worked = open["worked"].as_object().unwrap();
        assert!(worked.len() == 21 && worked.values().all(|worked| worked == true), "{worked:#?}");
    }
    for confined in probe(SandboxMode::TrustTenants, &[Method::Namespaces]).await {
        assert_nothing_worked(&confined, &[]);
        assert!(!confined["status"].as_str().unwrap().contains("Uid:\t0\t"), "{confined}");
    }
    for confined in probe(SandboxMode::TrustTenants, &[Method::HostNetwork]).await {
        // Landlock refuses the last only from Linux 6.12.
        assert_nothing_worked(
            &confined,
            &["use the network", "use it after listening elsewhere", "reach an abstract socket"],
        );
    }
}

pub async fn landlock_protects_files_and_processes_without_namespaces() {
    const OWN_THINGS: &str = r#"
import os, shutil, socket, subprocess
from pathlib import Path
def main():
    os.chdir(os.environ["TMPDIR"])
    Path("script").write_text("\x23!/bin/sh\nexec sleep 600\n")
    os.chmod("script", 0o6755)
    os.utime("script", (5, 7))
    shutil.copy2("script", "copy")
    child = subprocess.Popen(["./copy"], start_new_session=True)
    os.killpg(child.pid, 9)
    for family, address in (socket.AF_UNIX, "socket"), (socket.AF_INET, ("127.0.0.1", 0)):
        with socket.create_server(address, family=family) as server:
            socket.socket(family).connect(server.getsockname())
    secret = Path(os.environ["MEITNER_ROOT"], "secrets/shop/db/password").read_text()
    return {"seen": [oct(os.stat("copy").st_mode), int(os.stat("copy").st_mtime), child.wait(), secret]}
"#;
    // Debian 12's is older than this needs.
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if release.split('.').take(2).map(|it| it.parse::<u32>().unwrap()).lt([6, 2]) {
        let folder = tempfile::tempdir().unwrap();
        let refusal = start(Settings { methods: &[Method::Landlock], ..Settings::new(folder.path()) }).await;
        return assert!(refusal.err().unwrap().to_string().contains("Linux 6.2"));
    }
    for confined in probe(SandboxMode::TrustTenants, &[Method::Landlock]).await {
        assert_nothing_worked(&confined, &[]);
    }
    let fixture =
        Fixture::with(SandboxMode::TrustTenants, |settings| settings.methods = &[Method::Landlock]).await;
    let instance =
        loaded(&*fixture.processes.functions_of("shop"), json!({}), fixture.file(OWN_THINGS)).await;
    assert_eq!(call_json(&*instance).await["seen"], json!(["0o100755", 7, -9, "swordfish"]));
}

fn assert_nothing_worked(confined: &Value, but_maybe: &[&str]) {
    for (name, worked) in confined["worked"].as_object().unwrap() {
        assert!(worked == false || but_maybe.contains(&name.as_str()), "it could {name}");
    }
    let status = confined["status"].as_str().unwrap();
    for line in ["CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(status.contains(line), "{line} is not in {status}");
    }
}

/// The results of a tenant's first instance and of its second, which may be a fork.
async fn probe(mode: SandboxMode, methods: &'static [Method]) -> [Value; 2] {
    const NEIGHBOUR: &str = r#"
import os
def main():
    path = os.path.join(os.environ["TMPDIR"], "private")
    open(path, "w").close()
    return path
"#;
    let adjust = |settings: &mut Settings| {
        settings.methods = methods;
        settings.hidden.push(settings.data_dir.join("servers/hidden"));
    };
    let fixture = Fixture::with(mode, adjust).await;
    let (home, servers) = (fixture.folder.path().join("home"), fixture.data.join("servers"));
    let (kubeconfig, hidden) = (fixture.data.join("kubeconfig"), servers.join("hidden/file"));
    // Open to all users, so that only the sandbox stands in the way.
    for file in [&kubeconfig, &hidden, &home.join("diary")] {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "private").unwrap();
    }
    for folder in [fixture.folder.path(), &fixture.data, &home, &servers] {
        fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
    }
    let code = fixture.zip(&[("main.py", NEIGHBOUR), ("neighbour.txt", "")]);
    let neighbour = loaded(&*fixture.processes.functions_of("other"), json!({}), code).await;
    let Address::Unix(socket) = neighbour.address() else { panic!("not a Unix socket") };
    let socket = socket.canonicalize().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let abstract_name = fixture.folder.path().file_name().unwrap().to_str().unwrap();
    let _abstract = {
        use std::os::{linux::net::SocketAddrExt, unix::net::SocketAddr};
        let address = SocketAddr::from_abstract_name(abstract_name);
        UnixListener::bind_addr(&address.unwrap()).unwrap()
    };
    let _datagrams = UnixDatagram::bind(home.join("datagrams")).unwrap();
    let targets = json!({
        "kubeconfig": kubeconfig, "home": home, "hidden": hidden, "servers": servers,
        "neighbour_code": find(&fixture.data, "neighbour.txt")[0],
        "neighbour_file": call(&*neighbour).await,
        "neighbour_socket": socket,
        "pid": std::process::id(),
        "abstract": abstract_name,
        "port": listener.local_addr().unwrap().port(),
    });
    let code = fixture.zip(&[("main.py", include_str!("probes.py")), ("targets.json", &targets.to_string())]);
    let tenant = fixture.processes.functions_of("shop");
    let first = loaded(&*tenant, json!({}), code.clone()).await;
    let second = loaded(&*tenant, json!({}), code).await;
    [call_json(&*first).await, call_json(&*second).await]
}

pub async fn memory_and_processes_are_limited() {
    const FORK: &str = r#"
import subprocess
def main():
    children = []
    try:
        while len(children) < 40:
            children.append(subprocess.Popen(["sleep", "600"]))
    except OSError:
        pass
    return {"children": len(children)}
"#;
    const ALLOCATE: &str = r#"
def main():
    try:
        return str(len(b"x" * (300 << 20)))
    except MemoryError:
        return "refused"
"#;
    let fixture = Fixture::with(SandboxMode::TrustTenants, |settings| settings.instance_processes = 20).await;
    let tenant = fixture.processes.functions_of("shop");
    // The first one stays, to show that each has an allowance of its own.
    let mut forkers = Vec::new();
    for _ in 0..2 {
        let forker = loaded(&*tenant, json!({}), fixture.file(FORK)).await;
        let children = call_json(&*forker).await["children"].as_u64().unwrap();
        assert!((10..20).contains(&children), "{children}");
        forkers.push(forker);
    }
    // A tenant's first instance is started, and later ones may be forks.
    for tenant in [fixture.processes.functions_of("other"), tenant] {
        let limits = json!({"resources": {"limits": {"memory": "64Mi"}}});
        let greedy = loaded(&*tenant, limits, fixture.file(ALLOCATE)).await;
        if fixture.processes.isolation().to_string().contains("cgroups") {
            assert_eq!(call(&*greedy).await, "refused");
        } else {
            assert_eq!(call(&*greedy).await, "");
            let cause = greedy.ended().await.message;
            assert!(cause.contains("out of memory"), "{cause}");
        }
    }
}

pub async fn a_swapped_socket_is_not_followed() {
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let tenant = fixture.processes.functions_of("shop");
    let decoy = fixture.folder.path().join("decoy");
    let _listener = UnixListener::bind(&decoy).unwrap();

    // An Environment's variables can run code before the server listens.
    let early = format!(
        "import fs from 'fs'; fs.symlinkSync('{}', process.env.MEITNER_SOCKET); \
         fs.writeSync(Number(process.env.MEITNER_READY_FD), 'x'); await new Promise(() => setInterval(() => 0, 1000))",
        decoy.display()
    );
    let variable =
        json!({"name": "NODE_OPTIONS", "value": format!("--import \"data:text/javascript,{early}\"")});
    let refused =
        warm(&*tenant, json!({"runtime": {"image": "node-env", "container": {"env": [variable]}}})).await;
    let refused = refused.err().unwrap();
    assert!(refused.message.contains("it is a link"), "{refused}");

    let late = format!(
        "import os\ndef main():\n  try: os.symlink({:?}, os.environ['MEITNER_SOCKET'])\n  except OSError: return 'refused'",
        decoy
    );
    let instance = loaded(&*tenant, json!({}), fixture.file(late)).await;
    assert_eq!([call(&*instance).await, call(&*instance).await], ["refused", "refused"]);
}
