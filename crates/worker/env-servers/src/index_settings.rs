//! The host's package-index, proxy and CA settings as environment variables, so that a build needs
//! none of the user's configuration files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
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

/// Where pip, npm and Go read settings inside their installations, which a sandbox shows.
const INSTALLED_FILES: &[&str] = &[
    "pip.conf",
    "etc/pip.conf",
    "etc/npmrc",
    "lib/node_modules/npm/npmrc",
    "go.env",
    "go/go.env",
    "lib/go/go.env",
];
const FILE_VARIABLES: &[&str] =
    &["GOENV", "NPM_CONFIG_GLOBALCONFIG", "NPM_CONFIG_USERCONFIG", "PIP_CONFIG_FILE"];

/// Holds `@scope:registry URL` pairs, because `sh` may drop variables with names like npm's own for them.
pub const NPM_SCOPES_VARIABLE: &str = "MEITNER_NPM_SCOPES";

pub(crate) type Settings = BTreeMap<String, String>;

/// A package manager that is absent has no settings; the build that needs it says that it is absent.
pub(crate) fn of_host(kind: Kind, toolchain: Option<&Toolchain>) -> Settings {
    let mut settings: Settings = variables()
        .into_iter()
        .filter(|(name, _)| NETWORK.contains(&name.to_ascii_uppercase().as_str()))
        .collect();
    let Some(toolchain) = toolchain else { return settings };
    let ask = |command: &mut Command| output_of(command).unwrap_or_default();
    settings.extend(match kind {
        Kind::Python | Kind::PythonFastapi => {
            from_pip(&ask(Command::new(&toolchain.program).args(["-m", "pip", "config", "list"])))
        }
        Kind::Node => from_npm(&ask(Command::new("npm").args(["config", "list", "--json"])), &variables()),
        Kind::Go => {
            serde_json::from_str(&ask(Command::new(&toolchain.program).args(["env", "-json"]).args(GO)))
                .unwrap_or_default()
        }
        Kind::Binary => Settings::new(),
    });
    settings.retain(|_, value| !value.is_empty());
    settings
}

fn variables() -> Settings {
    let text =
        |(name, value): (OsString, OsString)| Some((name.into_string().ok()?, value.into_string().ok()?));
    std::env::vars_os().filter_map(text).collect()
}

/// The package managers' files that seem to hold credentials, of those in the system's folders or in `shown`.
pub fn files_with_passwords(shown: &[PathBuf]) -> Vec<PathBuf> {
    let prefixes =
        ["/usr", "/usr/local"].map(Path::new).into_iter().chain(shown.iter().map(PathBuf::as_path));
    let installed = prefixes.flat_map(|prefix| INSTALLED_FILES.iter().map(|name| prefix.join(name)));
    let named = FILE_VARIABLES.iter().flat_map(|name| [name.to_string(), name.to_lowercase()]);
    let has_password = |path: &PathBuf| {
        let content = if path.is_file() { std::fs::read(path).unwrap_or_default() } else { Vec::new() };
        ["@", "_auth", "_password"].iter().any(|sign| String::from_utf8_lossy(&content).contains(sign))
    };
    installed.chain(named.filter_map(std::env::var_os).map(PathBuf::from)).filter(has_password).collect()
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
        // pip passes over an empty setting, and takes the one before.
        .filter(|(_, value)| !value.is_empty())
        .collect()
}

fn from_npm(listing: &str, variables: &Settings) -> Settings {
    let all: BTreeMap<String, serde_json::Value> = serde_json::from_str(listing).unwrap_or_default();
    let mut all: Settings = all
        .into_iter()
        .filter_map(|(key, value)| {
            Some((key, value.as_str().map(str::to_owned).or(value.as_bool().map(|flag| flag.to_string()))?))
        })
        .collect();
    // npm leaves URLs with a password out of its listing, or masks it. So those come from where it read them.
    let files = ["globalconfig", "userconfig"].map(|key| std::fs::read_to_string(all.get(key)?).ok());
    let mut written: Settings = files.iter().flatten().flat_map(|file| from_npmrc(file, variables)).collect();
    written.extend(variables.iter().filter(|(_, value)| !value.is_empty()).filter_map(|(name, value)| {
        let key = name.to_ascii_lowercase().strip_prefix("npm_config_")?.replace('_', "-");
        Some((key, value.clone()))
    }));
    all.extend(written.into_iter().filter(|(_, value)| value.contains('@')));

    let (mut settings, mut scopes) = (Settings::new(), Vec::new());
    for (key, value) in all {
        if key.starts_with('@') && key.ends_with(":registry") && !value.is_empty() {
            scopes.push(format!("{key} {value}"));
            settings.insert(format!("npm_config_{key}"), value);
        } else if NPM.contains(&key.as_str()) {
            settings.insert(format!("npm_config_{}", key.replace('-', "_")), value);
        }
    }
    settings.extend((!scopes.is_empty()).then(|| (NPM_SCOPES_VARIABLE.to_owned(), scopes.join(" "))));
    settings
}

/// Reads lines such as `registry = "https://me:${PASSWORD}@host/" ; comment`.
fn from_npmrc(file: &str, variables: &Settings) -> Settings {
    let setting = |line: &str| {
        let (key, value) = line.split_once('=')?;
        let value = value.trim();
        let value = match value.strip_prefix(['"', '\'']) {
            Some(quoted) => quoted.split(&value[..1]).next()?,
            None => value.split([';', '#']).next()?.trim(),
        };
        let expand =
            |value: String, (name, text): (&String, &String)| value.replace(&format!("${{{name}}}"), text);
        Some((key.trim().to_owned(), variables.iter().fold(value.to_owned(), expand)))
    };
    file.lines().filter_map(setting).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_index_settings_are_passed_on() {
        let pip =
            from_pip(":env:.index-url='http://b'\nglobal.index-url='http://a'\nglobal.cache-dir='/home/u'");
        assert_eq!(pip, [("PIP_INDEX_URL".to_owned(), "http://b".to_owned())].into());
        let listing = r#"{"strict-ssl":false,"proxy":null,"cache":"/home/u","//a/:_authToken":"secret"}"#;
        let npm = from_npm(listing, &Settings::new());
        assert_eq!(npm, [("npm_config_strict_ssl".to_owned(), "false".to_owned())].into());
    }
}
