//! The host's package-index, proxy and CA settings as environment variables, so that a build needs
//! none of the user's configuration files.

use std::collections::BTreeMap;
use std::process::Command;

use crate::Kind;
use crate::toolchain::{Toolchain, output_of};

const NETWORK: &[&str] = &[
    "ALL_PROXY",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NODE_EXTRA_CA_CERTS",
    "NO_PROXY",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];
const PIP: &[&str] = &[
    "cert",
    "default-timeout",
    "extra-index-url",
    "find-links",
    "index-url",
    "no-index",
    "proxy",
    "retries",
    "timeout",
    "trusted-host",
];
const NPM: &[&str] = &["cafile", "https-proxy", "nodedir", "noproxy", "proxy", "registry", "strict-ssl"];
const GO: &[&str] =
    &["GOINSECURE", "GONOPROXY", "GONOSUMDB", "GOPRIVATE", "GOPROXY", "GOSUMDB", "GOTOOLCHAIN"];

pub(crate) type Settings = BTreeMap<String, String>;

/// A package manager that is absent has no settings; the build that needs it says that it is absent.
pub(crate) fn of_host(kind: Kind, toolchain: Option<&Toolchain>) -> Settings {
    let mut settings: Settings = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| NETWORK.contains(&name.to_ascii_uppercase().as_str()))
        .collect();
    let Some(toolchain) = toolchain else { return settings };
    let ask = |command: &mut Command| output_of(command).unwrap_or_default();
    settings.extend(match kind {
        Kind::Python | Kind::PythonFastapi => {
            from_pip(&ask(Command::new(&toolchain.program).args(["-m", "pip", "config", "list"])))
        }
        Kind::Node => from_npm(&ask(Command::new("npm").args(["config", "list", "--json"]))),
        Kind::Go => {
            serde_json::from_str(&ask(Command::new(&toolchain.program).args(["env", "-json"]).args(GO)))
                .unwrap_or_default()
        }
        Kind::Binary => Settings::new(),
    });
    settings.retain(|_, value| !value.is_empty());
    settings
}

/// Reads lines such as `global.index-url='…'`, in pip's order of precedence.
fn from_pip(listing: &str) -> Settings {
    ["global.", "install.", ":env:."]
        .into_iter()
        .flat_map(|section| {
            listing.lines().filter_map(move |line| line.strip_prefix(section)?.split_once('='))
        })
        .filter(|(key, _)| PIP.contains(key))
        .map(|(key, value)| {
            let name = format!("PIP_{}", key.to_ascii_uppercase().replace('-', "_"));
            (name, value.trim_matches(['\'', '"']).replace("\\n", " ").trim().to_owned())
        })
        .collect()
}

fn from_npm(listing: &str) -> Settings {
    let all: BTreeMap<String, serde_json::Value> = serde_json::from_str(listing).unwrap_or_default();
    all.into_iter()
        .filter(|(key, _)| {
            NPM.contains(&key.as_str()) || (key.starts_with('@') && key.ends_with(":registry"))
        })
        .filter_map(|(key, value)| {
            let value = value.as_str().map(str::to_owned).or(value.as_bool().map(|flag| flag.to_string()))?;
            let key = if key.starts_with('@') { key } else { key.replace('-', "_") };
            Some((format!("npm_config_{key}"), value))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_index_settings_are_passed_on() {
        let pip =
            from_pip(":env:.index-url='http://b'\nglobal.index-url='http://a'\nglobal.cache-dir='/home/u'");
        assert_eq!(pip, [("PIP_INDEX_URL".to_owned(), "http://b".to_owned())].into());
        let npm =
            from_npm(r#"{"strict-ssl":false,"proxy":null,"cache":"/home/u","//a/:_authToken":"secret"}"#);
        assert_eq!(npm, [("npm_config_strict_ssl".to_owned(), "false".to_owned())].into());
    }
}
