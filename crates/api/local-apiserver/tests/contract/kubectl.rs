//! Real kubectl, with no flags beyond those a user would type.

use std::process::Stdio;

use tempfile::{TempDir, tempdir};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::support::*;

const SPECS: &str = "
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {colour: red}
---
apiVersion: fission.io/v1
kind: Environment
metadata: {name: python}
spec: {version: 3, runtime: {image: red}}
";

struct Kubectl(TempDir);

impl Kubectl {
    fn new(kubeconfig: &str) -> Self {
        let kubectl = Self(tempdir().unwrap());
        kubectl.file("kubeconfig", kubeconfig);
        kubectl
    }

    fn file(&self, name: &str, content: &str) {
        std::fs::write(self.0.path().join(name), content).unwrap();
    }

    fn spawn(&self, arguments: &str) -> Child {
        let home = self.0.path();
        let mut command = Command::new("kubectl");
        command
            .args(arguments.split(' '))
            .current_dir(home)
            .env("HOME", home)
            .env("KUBECONFIG", home.join("kubeconfig"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command.spawn().expect("these tests need kubectl on the PATH")
    }

    async fn run(&self, arguments: &str) -> (bool, String, String) {
        let output =
            tokio::time::timeout(TIMEOUT, self.spawn(arguments).wait_with_output()).await.unwrap().unwrap();
        (
            output.status.success(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    }

    /// The output, with single spaces.
    async fn ok(&self, arguments: &str) -> String {
        let (succeeded, out, errors) = self.run(arguments).await;
        assert!(succeeded && !errors.to_lowercase().contains("warning"), "kubectl {arguments}: {errors}");
        out.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    async fn fails(&self, arguments: &str, expected: &str) {
        let (succeeded, _, errors) = self.run(arguments).await;
        assert!(!succeeded && errors.contains(expected), "kubectl {arguments}: {errors}");
    }
}

fn as_admin(server: &Server) -> Kubectl {
    Kubectl::new(&std::fs::read_to_string(&server.kubeconfig).unwrap())
}

#[tokio::test]
async fn creates_labels_watches_and_deletes() {
    let server = Server::start();
    let kubectl = as_admin(&server);
    kubectl.ok("create namespace shop").await;
    kubectl.ok("create secret generic db -n shop --from-literal=user=me --from-literal=empty=").await;
    kubectl.ok("create configmap settings -n shop --from-literal=colour=red").await;
    let data = kubectl.ok("get secret/db cm/settings -n shop -o jsonpath={.items[*].data}").await;
    assert_eq!(data, r#"{"empty":"","user":"bWU="} {"colour":"red"}"#);
    assert!(kubectl.ok("get secrets -A").await.starts_with("NAMESPACE NAME TYPE DATA AGE shop db Opaque 2 "));
    assert!(kubectl.ok("describe secret db -n shop").await.contains("user: 2 bytes"));

    let mut watch = kubectl.spawn("get namespaces --watch --show-labels");
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut shows = async |text| {
        while !tokio::time::timeout(TIMEOUT, lines.next_line())
            .await
            .unwrap()
            .unwrap()
            .unwrap()
            .contains(text)
        {}
    };
    shows("shop").await;
    kubectl.ok("label ns shop fission.io/managed=true").await;
    shows("fission.io/managed=true").await;
    kubectl.ok("delete namespace shop").await;
    shows("Terminating").await;
    kubectl.fails("get namespace shop", "not found").await;
}

#[tokio::test]
async fn applies_and_applies_again() {
    let server = Server::start();
    let kubectl = as_admin(&server);
    for (specs, outcome) in
        [(SPECS.into(), "created"), (SPECS.into(), "unchanged"), (SPECS.replace("red", "blue"), "configured")]
    {
        kubectl.file("specs.yaml", &specs);
        let expected = format!("configmap/settings {outcome} environment.fission.io/python {outcome}");
        assert_eq!(kubectl.ok("apply -f specs.yaml").await, expected);
    }
    assert!(kubectl.ok("get environments").await.contains("python blue"));
    assert!(kubectl.ok("explain fn.spec").await.contains("InvokeStrategy"));
    kubectl.file("list.json", &kubectl.ok("get cm,environments -o json").await);
    kubectl.ok("apply -f list.json").await;
    kubectl.file("slip.yaml", &SPECS.replace("\ndata:", "\ndta:"));
    kubectl.fails("apply -f slip.yaml", "unknown field").await;
    kubectl.fails("apply --server-side -f specs.yaml", "without --server-side").await;
    kubectl.ok("delete -f specs.yaml").await;
    assert_eq!(kubectl.ok("get cm,environments,pods,services -o name").await, "");
}

#[tokio::test]
async fn works_with_a_tenants_kubeconfig() {
    let server = Server::start();
    let kubectl = Kubectl::new(&server.tenant("123").await);
    kubectl.file("specs.yaml", SPECS);
    kubectl.ok("apply -f specs.yaml").await;
    assert_eq!(server.admin.names("/api/v1/namespaces/123/configmaps").await, ["settings"]);
    assert_eq!(kubectl.ok("auth can-i create functions").await, "yes");
    kubectl.fails("label ns 123 a=b", "Forbidden").await;
}
