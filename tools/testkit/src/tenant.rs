//! One namespace, and what its owner does there.

use std::io::{Cursor, Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use crate::{Answer, Api, Load, Output, Platform, check, eventually, in_background};

/// On a cluster, dropping it deletes the namespace.
pub struct Tenant<'a> {
    pub name: String,
    pub platform: &'a Platform,
}

impl Tenant<'_> {
    /// Runs the CLI in this namespace.
    pub async fn cli(&self, line: &str) -> Output {
        self.platform.cli(&format!("{line} -n {}", self.name)).await
    }

    /// Sets or removes the label that makes it a tenant, and does not wait.
    pub async fn label(&self, is_managed: bool) {
        let patch = json!({"metadata": {"labels": {"fission.io/managed": is_managed.then_some("true")}}});
        self.platform.api.patch(&format!("/api/v1/namespaces/{}", self.name), patch).await;
    }

    /// The API path of `functions`, `secrets/token` or the like.
    pub fn path(&self, resource: &str) -> String {
        crate::path(&self.name, resource)
    }

    pub async fn get(&self, resource: &str) -> Value {
        self.platform.api.get(&self.path(resource)).await
    }

    pub async fn patch(&self, resource: &str, merge: Value) -> Value {
        self.platform.api.patch(&self.path(resource), merge).await
    }

    /// Creates a Secret, a ConfigMap or one of Fission's kinds from its `spec`, `data` or other `fields`.
    pub async fn create(&self, kind: &str, name: &str, mut fields: Value) -> Value {
        fields["apiVersion"] =
            if matches!(kind, "Secret" | "ConfigMap") { "v1" } else { "fission.io/v1" }.into();
        fields["kind"] = kind.into();
        fields["metadata"]["name"] = name.into();
        self.platform.api.create(&self.path(&format!("{}s", kind.to_lowercase())), fields).await
    }

    /// An Environment named `language` (python, node, go, binary), with Fission's image and builder.
    pub async fn environment(&self, language: &str, pool_size: u32) {
        let image = format!("ghcr.io/fission/{language}");
        let flags =
            format!("--image {image}-env --builder {image}-builder --poolsize {pool_size} --graceperiod 60");
        self.cli(&format!("env create --name {language} {flags}")).await.ok();
    }

    /// Writes a function's code to a file and gives the file's name.
    pub fn code(&self, language: &str, source: &str) -> String {
        let extension = match language {
            "python" => "py",
            "node" => "js",
            "go" => "go",
            _ => "sh",
        };
        let name = format!("code{:08x}.{extension}", fastrand::u32(..));
        self.platform.setup.write(&name, source);
        name
    }

    /// `fn create` with more `flags`, and a route for GET and POST at `/NAME`. The function has loaded then.
    pub async fn function(&self, name: &str, language: &str, source: &str, flags: &str) {
        let (file, route) =
            (self.code(language, source), format!("--url /{name} --method GET --method POST"));
        self.cli(&format!("fn create --name {name} --env {language} --code {file} {route} {flags}"))
            .await
            .ok();
    }

    /// The same through the resource API, with more fields of the Function's `spec`. Nothing is loaded
    /// or waited for.
    pub async fn declare_function(&self, name: &str, language: &str, source: &str, mut spec: Value) {
        let environment = json!({"name": language, "namespace": self.name});
        let code = json!({"type": "literal", "literal": STANDARD.encode(source)});
        self.create("Package", name, json!({"spec": {"environment": environment, "deployment": code}})).await;
        spec["environment"] = environment;
        spec["package"]["packageref"] = json!({"name": name, "namespace": self.name});
        if spec["InvokeStrategy"].is_null() {
            spec["InvokeStrategy"] =
                json!({"StrategyType": "execution", "ExecutionStrategy": {"ExecutorType": "poolmgr"}});
        }
        self.create("Function", name, json!({"spec": spec})).await;
        let target = json!({"type": "name", "name": name});
        let route =
            json!({"relativeurl": format!("/{name}"), "methods": ["GET", "POST"], "functionref": target});
        self.create("HTTPTrigger", name, json!({"spec": route})).await;
    }

    pub fn host(&self) -> String {
        format!("{}.localhost", self.name)
    }

    /// A request to the tenant's own host; send it with [`Answer::of`].
    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.platform.router.request(method, &self.host(), path)
    }

    pub async fn call(&self, path: &str) -> Answer {
        Answer::of(self.request("GET", path)).await
    }

    /// The answer to the first call that finds the route.
    pub async fn first_answer(&self, path: &str) -> Answer {
        let what = format!("a route for {path}");
        eventually(&what, async || check(self.call(path).await, |answer| answer.status != 404)).await
    }

    /// Calls until the answer is a success with this body. Only a missing route, and then the old version's
    /// success, may come before. Where there is no old version, use [`Self::first_answer`].
    pub async fn until_answers(&self, path: &str, body: &str) {
        self.until_answers_after(path, &[], body).await;
    }

    /// The same, where the state before the change answers with one of the statuses `before`.
    pub async fn until_answers_after(&self, path: &str, before: &[u16], body: &str) {
        self.until(path, before, &format!("{body:?}"), |answer| answer.is_ok() && answer.body == body).await;
    }

    /// Calls until the answer has this status. Any other failure than a missing route fails the test.
    pub async fn until_status(&self, path: &str, status: u16) -> Answer {
        self.until_status_after(path, &[], status).await
    }

    /// The same, where the state before the change answers with one of the statuses `before`.
    pub async fn until_status_after(&self, path: &str, before: &[u16], status: u16) -> Answer {
        self.until(path, before, &status.to_string(), |answer| answer.status == status).await
    }

    async fn until(
        &self,
        path: &str,
        before: &[u16],
        goal: &str,
        is_reached: impl Fn(&Answer) -> bool,
    ) -> Answer {
        let (what, mut is_routed) = (format!("{path} to answer {goal}"), false);
        eventually(&what, async || {
            let answer = self.call(path).await;
            is_routed |= answer.status != 404;
            let is_on_the_way = answer.is_ok() || !is_routed || before.contains(&answer.status);
            assert!(
                is_reached(&answer) || is_on_the_way,
                "a call failed while waiting for {what}: {answer:?}"
            );
            check(answer, &is_reached)
        })
        .await
    }

    /// Waits for a route to come or go. It asks with DELETE, which the route must lack, so nothing is loaded.
    pub async fn until_routed(&self, path: &str, is_routed: bool) {
        self.platform.router.until_routed(&self.host(), path, is_routed).await;
    }

    pub async fn load(&self, path: &str) -> Load {
        Load::start(&self.platform.router.url, &self.host(), path).await
    }

    pub async fn instances(&self) -> Vec<String> {
        self.platform.instances(&self.name).await
    }

    pub async fn until_nothing_runs(&self) {
        eventually("all instances to end", async || check(self.instances().await, Vec::is_empty)).await;
    }
}

impl Drop for Tenant<'_> {
    fn drop(&mut self) {
        if self.platform.is_cluster() {
            let (kubeconfig, path) =
                (self.platform.kubeconfig.clone(), format!("/api/v1/namespaces/{}", self.name));
            let delete =
                async move { Api::connect(&kubeconfig).await.send("DELETE", &path, &Value::Null).await };
            let _ = in_background(delete).join();
        }
    }
}

/// An uncompressed zip whose files are all executable.
pub fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).unix_permissions(0o755);
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in files {
        writer.start_file(*name, options).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}
