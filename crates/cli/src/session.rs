//! One run of a command: its flags, and connections that are made when first needed.

use anyhow::Result;
use kube::Config;
use tokio::sync::OnceCell;

use crate::{api::Api, control::Control, flags::Flags, target};

pub struct Session<'a> {
    pub flags: Flags<'a>,
    config: OnceCell<Config>,
    api: OnceCell<Api>,
    control: OnceCell<Control>,
}

impl<'a> Session<'a> {
    pub fn new(flags: Flags<'a>) -> Self {
        Self { flags, config: OnceCell::new(), api: OnceCell::new(), control: OnceCell::new() }
    }

    async fn config(&self) -> Result<&Config> {
        self.config.get_or_try_init(|| target::config(self.flags)).await
    }

    pub async fn api(&self) -> Result<&Api> {
        self.api.get_or_try_init(|| async { Api::new(self.config().await?) }).await
    }

    pub async fn control(&self) -> Result<&Control> {
        let connect = || async {
            Control::new(
                self.config().await?,
                self.api().await?.clone(),
                self.flags.text("meitner-namespace"),
            )
        };
        self.control.get_or_try_init(connect).await
    }

    /// Whether the command writes or prints a spec, and so needs no server.
    pub fn is_offline(&self) -> bool {
        self.flags.is_on("spec") || self.flags.is_on("dry")
    }

    /// A command to print, in backticks, that reaches the same server and namespace as this one.
    pub async fn suggest(&self, command: &str) -> String {
        let namespace = self.namespace().await.unwrap_or_default();
        let mut line = format!("meitner {command}");
        if !namespace.is_empty() {
            line += &format!(" -n {namespace}");
        }
        for flag in ["kubeconfig", "kube-context", "meitner-namespace"] {
            if self.flags.given(flag) {
                line += &format!(" --{flag} {}", self.flags.text(flag));
            }
        }
        format!("`{line}`")
    }

    /// For a spec, only what the flag says: `spec apply` fills in the rest.
    pub async fn namespace(&self) -> Result<String> {
        let flag = self.flags.text("namespace");
        if !flag.is_empty() || self.is_offline() {
            return Ok(flag);
        }
        match std::env::var("FISSION_DEFAULT_NAMESPACE") {
            Ok(namespace) if !namespace.is_empty() => Ok(namespace),
            _ => Ok(self.config().await?.default_namespace.clone()),
        }
    }
}
