//! A running `meitner console`, and the browser that visits it.

use std::{
    fs::File,
    path::Path,
    process::{Command, Stdio},
};

use meitner_testkit::{Answer, Output, Platform, Router, default_timeout};
use reqwest::RequestBuilder;
use tokio::io::{AsyncBufReadExt, BufReader};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct Console {
    /// As printed, with the token.
    url: String,
    _process: tokio::process::Child,
}

impl Console {
    pub async fn start(platform: &Platform, kubeconfig: &Path) -> Self {
        let mut command = tokio::process::Command::from(platform.setup.command(&platform.setup.binary));
        command.args(["console", "--no-open", "-v0", "--kubeconfig"]).arg(kubeconfig);
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let url = tokio::time::timeout(default_timeout(), lines.next_line()).await.unwrap().unwrap();
        Self { url: url.expect("the console ended without printing its address"), _process: process }
    }

    pub fn token(&self) -> &str {
        self.url.split_once("/#token=").unwrap().1
    }

    /// Without the token.
    pub fn request(&self, method: &str, host: &str, path: &str) -> RequestBuilder {
        Router::new(self.url.split_once("/#").unwrap().0).request(method, host, path)
    }

    pub async fn ask(&self, method: &str, path: &str) -> Answer {
        Answer::of(self.request(method, "localhost", path).bearer_auth(self.token())).await
    }

    /// Plays a scenario of `browser.mjs`.
    pub async fn browse(&self, scenario: &str, tenant: &str) {
        install_playwright();
        let mut node = Command::new("node");
        node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/console/browser.mjs"));
        node.args([scenario, &self.url, tenant]);
        Output::of(node).await.ok();
    }
}

fn install_playwright() {
    let lock = File::create(concat!(env!("CARGO_TARGET_TMPDIR"), "/npm.lock")).unwrap();
    lock.lock().unwrap();
    if !Path::new(REPOSITORY).join("node_modules/playwright-core/package.json").exists() {
        let npm =
            Command::new("npm").args(["ci", "--no-audit", "--no-fund"]).current_dir(REPOSITORY).output();
        let npm = npm.expect("the console's tests need npm on the PATH");
        assert!(npm.status.success(), "npm ci failed: {}", String::from_utf8_lossy(&npm.stderr));
    }
}
