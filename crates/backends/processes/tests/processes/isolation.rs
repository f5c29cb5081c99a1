//! What code must not be able to do. Every target is a file, listener or process of the test's own.

use std::{
    fs,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, net::UnixListener},
};

use meitner_dispatch::Address;
use meitner_processes::{Isolation, SandboxMode};
use serde_json::{Value, json};

use crate::fixture::{Fixture, call, call_json, find, loaded, warm};

pub async fn forbidden_things_fail_only_in_the_sandbox() {
    for open in probe(SandboxMode::Off).await.1 {
        let worked = open["worked"].as_object().unwrap();
        assert!(worked.len() == 13 && worked.values().all(|worked| worked == true), "{worked:#?}");
    }

    let (isolation, instances) = probe(SandboxMode::Required).await;
    println!("{isolation}");
    let lacks_landlock = isolation.to_string().contains("Landlock");
    for confined in instances {
        for (name, worked) in confined["worked"].as_object().unwrap() {
            let allowed = name == "use the network" || (name == "reach an abstract socket" && lacks_landlock);
            assert_eq!(worked, allowed, "{name}");
        }
        let status = confined["status"].as_str().unwrap();
        for line in ["CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
            assert!(status.contains(line), "{line} is not in {status}");
        }
        assert!(!status.contains("Uid:\t0\t"), "{status}");
    }
}

/// The results of a tenant's first instance and of its second, which may be a fork.
async fn probe(mode: SandboxMode) -> (Isolation, [Value; 2]) {
    const NEIGHBOUR: &str = r#"
import os
def main():
    path = os.path.join(os.environ["TMPDIR"], "private")
    open(path, "w").close()
    return path
"#;
    let fixture =
        Fixture::with(mode, |settings| settings.hidden.push(settings.data_dir.join("servers/hidden"))).await;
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
    #[cfg(target_os = "linux")]
    let _abstract = {
        use std::os::{linux::net::SocketAddrExt, unix::net::SocketAddr};
        let address = SocketAddr::from_abstract_name(abstract_name);
        UnixListener::bind_addr(&address.unwrap()).unwrap()
    };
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
    (fixture.processes.isolation().clone(), [call_json(&*first).await, call_json(&*second).await])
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
    let fixture = Fixture::with(SandboxMode::Required, |settings| settings.instance_processes = 20).await;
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
    let fixture = Fixture::new(SandboxMode::Required).await;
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
