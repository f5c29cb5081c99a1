//! A running `meitner console`, and the browser that visits it.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use meitner_testkit::{Answer, Output, Platform, Router, check, default_timeout, eventually};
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
        let mut command = platform.setup.command(&platform.setup.binary);
        command.args(["console", "--no-open", "-v0", "--kubeconfig"]).arg(kubeconfig);
        Self::spawn(command).await
    }

    /// Also gives the command line of the browser that it starts, which is a script that only notes it.
    pub async fn open(platform: &Platform) -> (Self, String) {
        for name in ["xdg-open", "open"] {
            let script = platform.setup.write(format!("bin/{name}"), "#!/bin/sh\necho \"$@\" >opened\n");
            fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
        }
        let (mut command, folder) = (platform.command(&platform.setup.binary), platform.setup.work_dir());
        command.args(["console", "-v0"]).env("PATH", folder.join("bin"));
        let console = Self::spawn(command).await;
        let read = || fs::read_to_string(folder.join("opened")).unwrap_or_default();
        let line = eventually("the browser", async || check(read(), |line| line.ends_with('\n'))).await;
        (console, line.trim().to_owned())
    }

    async fn spawn(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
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
        self.browse_at(&self.url, scenario, tenant).await;
    }

    pub async fn browse_at(&self, url: &str, scenario: &str, tenant: &str) {
        install_playwright();
        let mut node = Command::new("node");
        node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/console/browser.mjs"));
        node.args([scenario, url, tenant]);
        Output::of(node).await.ok();
    }
}

pub fn install_playwright() {
    let lock = File::create(concat!(env!("CARGO_TARGET_TMPDIR"), "/npm.lock")).unwrap();
    lock.lock().unwrap();
    if !Path::new(REPOSITORY).join("node_modules/playwright-core/package.json").exists() {
        let npm =
            Command::new("npm").args(["ci", "--no-audit", "--no-fund"]).current_dir(REPOSITORY).output();
        let npm = npm.expect("the console's tests need npm on the PATH");
        assert!(npm.status.success(), "npm ci failed: {}", String::from_utf8_lossy(&npm.stderr));
    }
}
