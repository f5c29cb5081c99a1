//! A namespace with a Python environment and functions, made of resources that both platforms take.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    api::NAMESPACES,
    client::{Call, Client},
    procfs,
    testbed::Testbed,
    wait,
};

const LABEL: &str = "fission.io/enabled";
const DEFAULT: &str = "default";
/// Labels the core objects that the benchmark makes.
const BENCH_LABEL: &str = "bench";
const KINDS: [&str; 4] = ["HTTPTrigger", "Function", "Package", "Environment"];
/// A quota holds either platform to this, as a small node does not survive many more.
const MAX_PODS: usize = 24;
/// Longer than an instance idles before it loads Flask, and than a pool waits before it refills.
const POOL_IDLE_TIME: Duration = Duration::from_millis(350);

pub struct Tenant<'a> {
    pub testbed: &'a Testbed,
    pub name: String,
    /// Starts every path and answer, so that no cache knows a function's code from an earlier round.
    tag: String,
    pool: usize,
}

pub struct Function {
    pub call: Call,
    /// A method that the route does not take: 405 shows that the route is there, and starts nothing.
    probe: Call,
}

pub fn code_answering(text: &str) -> String {
    format!("def main():\n    return {text:?}\n")
}

fn new_name() -> String {
    format!("bench-{:08x}", fastrand::u32(..))
}

impl<'a> Tenant<'a> {
    /// Runs `work` in a new namespace, not yet a tenant, and leaves no pod behind.
    pub fn with<R>(testbed: &'a Testbed, pool: usize, work: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        Self::create(testbed, new_name(), pool)?.run_and_remove(work)
    }

    /// The same in `default`: Fission is at its best only in the namespaces that it starts with.
    pub fn with_default<R>(
        testbed: &'a Testbed,
        pool: usize,
        work: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<R> {
        let tenant = Self { testbed, name: DEFAULT.to_owned(), tag: new_name(), pool };
        for collection in KINDS.map(|kind| tenant.collection(kind)).into_iter().chain([tenant.core("pods")]) {
            ensure!(
                testbed.api.list(&collection)?.is_empty(),
                "{collection} is not empty; use a fresh cluster"
            );
        }
        tenant.add_environment()?;
        tenant.run_and_remove(work)
    }

    pub fn create(testbed: &'a Testbed, name: String, pool: usize) -> Result<Self> {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        testbed.api.create(NAMESPACES, &namespace)?;
        let tenant = Self { testbed, tag: name.clone(), name, pool };
        tenant.add_environment()?;
        Ok(tenant)
    }

    fn add_environment(&self) -> Result<()> {
        let spec = json!({
            "version": 3,
            "runtime": {"image": self.testbed.image},
            "poolsize": self.pool,
            "terminationGracePeriod": 1,
        });
        self.add_resource("Environment", "python", spec).map(drop)
    }

    fn run_and_remove<R>(self, work: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        let result = self.limit_pods().and_then(|()| work(&self));
        let removed = self.remove();
        result.and_then(|value| removed.map(|()| value))
    }

    fn limit_pods(&self) -> Result<()> {
        if self.testbed.is_cluster() {
            self.add_core("ResourceQuota", "pods", "spec", json!({"hard": {"pods": MAX_PODS.to_string()}}))?;
            let (quota, accounts) = (self.core("resourcequotas/pods"), self.core("serviceaccounts"));
            wait::until("the namespace takes pods", || {
                Ok(self.testbed.api.get(&quota)?["status"]["used"].is_object()
                    && !self.testbed.api.list(&accounts)?.is_empty())
            })?;
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        // While it is still a tenant, as Fission removes its finalizers only then.
        for kind in KINDS {
            self.testbed.api.delete(&self.collection(kind))?;
        }
        let functions = self.collection("Function");
        wait::until("the functions are gone", || Ok(self.testbed.api.list(&functions)?.is_empty()))?;
        if self.testbed.is_cluster() {
            self.testbed.api.delete(&self.core("pods"))?;
            for plural in ["secrets", "configmaps", "resourcequotas", "services"] {
                self.testbed.api.delete(&self.core(&format!("{plural}?labelSelector={BENCH_LABEL}")))?;
            }
        }
        if self.name != DEFAULT {
            self.testbed.api.delete(&self.path())?;
        }
        wait::until("the pods are gone", || Ok(self.testbed.pods(&self.name)?.is_empty()))
    }

    pub fn path(&self) -> String {
        format!("{NAMESPACES}/{}", self.name)
    }

    pub fn core(&self, rest: &str) -> String {
        format!("{}/{rest}", self.path())
    }

    fn collection(&self, kind: &str) -> String {
        format!("/apis/fission.io/v1/namespaces/{}/{}s", self.name, kind.to_lowercase())
    }

    pub fn add_core(&self, kind: &str, name: &str, field: &str, content: Value) -> Result<Value> {
        let metadata = json!({"name": name, "labels": {BENCH_LABEL: "true"}});
        let object = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: content});
        self.testbed.api.create(&self.core(&format!("{}s", kind.to_lowercase())), &object)
    }

    fn add_resource(&self, kind: &str, name: &str, spec: Value) -> Result<Value> {
        let metadata = json!({"name": name, "namespace": self.name});
        let object = json!({"apiVersion": "fission.io/v1", "kind": kind, "metadata": metadata, "spec": spec});
        self.testbed.api.create(&self.collection(kind), &object)
    }

    pub fn reference(&self, name: &str) -> Value {
        json!({"name": name, "namespace": self.name})
    }

    /// A function that answers with its own path, so that an answer from any other is wrong.
    pub fn add_hello(&self, name: &str, fields: Value) -> Result<Function> {
        let answer = format!("/{}/{name}", self.tag);
        self.add_function(name, &code_answering(&answer), &answer, fields)
    }

    /// A package, a function whose spec also has `fields`, and its route.
    pub fn add_function(&self, name: &str, code: &str, answer: &str, fields: Value) -> Result<Function> {
        let environment = self.reference("python");
        let archive = json!({"type": "literal", "literal": BASE64_STANDARD.encode(code)});
        self.add_resource("Package", name, json!({"environment": environment, "deployment": archive}))?;
        let mut spec = json!({
            "environment": environment,
            "package": {"packageref": self.reference(name)},
            "InvokeStrategy": strategy("poolmgr"),
            "functionTimeout": 60,
            "idletimeout": 120,
            "concurrency": 500,
            "requestsPerPod": 1,
        });
        for (field, value) in fields.as_object().into_iter().flatten() {
            spec[field] = value.clone();
        }
        self.add_resource("Function", name, spec)?;
        let path = format!("/{}/{name}", self.tag);
        let route =
            json!({"relativeurl": path, "methods": ["GET"], "functionref": {"type": "name", "name": name}});
        self.add_resource("HTTPTrigger", name, route)?;
        let router = &self.testbed.router;
        Ok(Function {
            call: Call::get(router, &path, answer),
            probe: Call::new(router, "DELETE", &path, "", ""),
        })
    }

    pub fn set_label(&self, on: bool) -> Result<()> {
        let labels = json!({LABEL: on.then_some("true")});
        self.testbed.api.patch(&self.path(), &json!({"metadata": {"labels": labels}})).map(drop)
    }

    /// Makes it a tenant, and waits for the routes and a full pool.
    pub fn enable<'f>(&self, functions: impl IntoIterator<Item = &'f Function>) -> Result<()> {
        self.set_label(true)?;
        let mut client = Client::default();
        for function in functions {
            wait::until("the route is there", || function.is_routed(&mut client))?;
        }
        self.settle(0)
    }

    /// How many pods it has, or on one machine how many processes the server has.
    pub fn workload_size(&self) -> Result<usize> {
        let testbed = self.testbed;
        Ok(if testbed.is_cluster() { testbed.pods(&self.name)?.len() } else { testbed.process_tree()?.len() })
    }

    /// Waits until the pool is full again beside `loaded` instances, and the platform is idle.
    pub fn settle(&self, loaded: usize) -> Result<()> {
        self.settle_with(loaded, None)
    }

    /// The same for a process that is not the platform's.
    pub fn settle_with(&self, loaded: usize, other: Option<u32>) -> Result<()> {
        let mut pods = Vec::new();
        if self.testbed.is_cluster() {
            wait::until("the pool is full", || {
                pods = self.testbed.pods(&self.name)?;
                Ok(pods.len() >= self.pool + loaded && pods.iter().all(is_ready))
            })?;
        }
        // A pod is ready once its containers run, which may be long before Python has started in it.
        let mut processes = pods.iter().map(procfs::of_pod).collect::<Result<Vec<_>>>()?.concat();
        processes.extend(other);
        self.testbed.until_idle_with(processes, POOL_IDLE_TIME)
    }
}

impl Function {
    pub fn is_routed(&self, client: &mut Client) -> Result<bool> {
        match client.status(&self.probe)? {
            404 => Ok(false),
            405 => Ok(true),
            status => bail!("a route's probe got {status}: {}", client.last_body()),
        }
    }

    /// The first call, where it is not what is measured.
    pub fn warm_up(&self) -> Result<()> {
        let mut client = Client::default();
        client.check(&self.call).with_context(|| format!("the first call failed: {}", client.last_body()))
    }
}

pub fn strategy(executor: &str) -> Value {
    json!({
        "StrategyType": "execution",
        "ExecutionStrategy": {"ExecutorType": executor, "MinScale": 0, "MaxScale": 1, "SpecializationTimeout": 120},
    })
}

pub fn is_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    pod["metadata"]["deletionTimestamp"].is_null()
        && conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
