//! Finds the URLs in a build's variables, and puts the relay's in their place.

use std::{collections::BTreeMap, net::SocketAddr};

use base64::{Engine, prelude::BASE64_STANDARD};
use meitner_env_servers::NPM_SCOPES_VARIABLE;
use meitner_limits::Grant;
use percent_encoding::percent_decode_str;
use url::{Host, Position, Url};

pub type Variables = BTreeMap<String, String>;

const NO_PROXY: [&str; 3] = ["npm_config_noproxy", "no_proxy", "NO_PROXY"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    PipIndex,
    NpmIndex,
    GoIndex,
    Proxy,
}

impl Role {
    fn of(variable: &str) -> Option<Self> {
        Some(match variable.to_ascii_uppercase().as_str() {
            "PIP_INDEX_URL" | "PIP_EXTRA_INDEX_URL" | "PIP_FIND_LINKS" => Self::PipIndex,
            "NPM_CONFIG_REGISTRY" | NPM_SCOPES_VARIABLE => Self::NpmIndex,
            scoped if scoped.starts_with("NPM_CONFIG_@") => Self::NpmIndex,
            "GOPROXY" | "GOSUMDB" => Self::GoIndex,
            proxy if proxy.ends_with("_PROXY") && proxy != "NO_PROXY" => Self::Proxy,
            _ => return None,
        })
    }

    fn separators(self) -> &'static [char] {
        if self == Self::GoIndex { &[',', '|', ' '] } else { &[' ', '\t', '\n'] }
    }

    /// `None` for a word that is no URL, such as a path or Go's `direct`.
    fn parse(self, word: &str) -> Option<Result<Url, url::ParseError>> {
        match self {
            _ if word.contains("://") => Some(Url::parse(word)),
            Self::Proxy if is_set(word) => Some(Url::parse(&format!("http://{word}"))),
            Self::GoIndex if word.contains([':', '@']) && !word.starts_with('/') => {
                Some(Url::parse(&format!("https://{word}")))
            }
            _ => None,
        }
    }

    fn knows(self, scheme: &str) -> bool {
        matches!((self, scheme), (_, "http" | "https") | (Self::Proxy, "socks5" | "socks5h"))
    }
}

/// Where the variables' indexes and proxies listen.
pub fn sources(variables: &[(String, String)]) -> Vec<Grant> {
    let source = |role: Role, word| {
        let url = role.parse(word)?.ok()?;
        // That of SOCKS.
        let port = url.port_or_known_default().unwrap_or(1080);
        Some(match url.host()? {
            Host::Domain(name) => Grant::Host(name.to_owned(), port),
            Host::Ipv4(address) => Grant::Address((address, port).into()),
            Host::Ipv6(address) => Grant::Address((address, port).into()),
        })
    };
    let known = variables.iter().filter_map(|(name, value)| Some((Role::of(name)?, value)));
    known
        .flat_map(|(role, value)| value.split(role.separators()).filter_map(move |word| source(role, word)))
        .collect()
}

/// npm turns a proxy off with `false`.
fn is_set(value: &str) -> bool {
    !matches!(value, "" | "false")
}

/// An index or a proxy. Has no `Debug`, which would show the password.
pub struct Upstream {
    pub variable: String,
    pub role: Role,
    /// Without credentials.
    pub url: Url,
    pub login: Option<Login>,
    /// What the URLs that lead to this index start with.
    pub prefix: String,
}

impl Upstream {
    pub fn host_and_port(&self) -> &str {
        &self.url[Position::BeforeHost..Position::AfterPort]
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Login {
    pub user: String,
    pub password: String,
}

impl Login {
    /// Removes it from the URL. A user name alone counts, as that is how tokens are given.
    pub fn take(url: &mut Url) -> Option<Self> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login =
            Self { user: decode(url.username()), password: decode(url.password().unwrap_or_default()) };
        _ = (url.set_password(None), url.set_username(""));
        (!login.user.is_empty() || !login.password.is_empty()).then_some(login)
    }

    pub fn base64(&self) -> String {
        BASE64_STANDARD.encode(format!("{}:{}", self.user, self.password))
    }
}

/// Fails where a password may be in a URL that cannot be read, since passing that on would show it.
pub fn have_credentials(variables: &Variables) -> Result<bool, String> {
    let mut found = false;
    for (name, value) in variables.iter().filter(|(_, value)| value.contains('@')) {
        let Some(role) = Role::of(name) else { continue };
        let unreadable = || {
            format!(
                "the server's {name} seems to hold a password, but cannot be read as an http, https or socks5 URL; \
                 the operator must percent-encode the password's special characters (/ as %2F) and any @ in the \
                 path (as %40), and restart the server"
            )
        };
        for word in value.split(role.separators()) {
            let Some(url) = role.parse(word) else {
                // Neither a folder nor a scope, so the rest of a password with a space.
                if word.contains('@') && !word.starts_with(['/', '.', '@']) {
                    return Err(unreadable());
                }
                continue;
            };
            let mut url = url.map_err(|_| unreadable())?;
            let has_login = Login::take(&mut url).is_some();
            if may_end_login_late(role, word, &url) || has_login && !role.knows(url.scheme()) {
                return Err(unreadable());
            }
            found |= has_login;
        }
    }
    Ok(found)
}

/// A `/`, `?` or `#` in a password ends the URL's host early, and leaves the rest of the password after it.
/// An index's path may have an `@` too, as in `/@scope` and `/feed@Release`, so one passes if it leaves no doubt.
fn may_end_login_late(role: Role, word: &str, url: &Url) -> bool {
    let after_scheme = word.split_once("://").map_or(word, |(_, rest)| rest);
    let (authority, tail) = after_scheme.split_once(['/', '\\', '?', '#']).unwrap_or((after_scheme, ""));
    if !tail.contains('@') {
        return false;
    }
    let has_port = authority.rsplit('@').next().is_some_and(|host| host.contains(':'));
    let is_surely_a_host = match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.contains('.') && !has_port,
        // The parser also takes a plain number for an address.
        Some(address) => authority.contains(&address.to_string()),
        None => url.scheme() == "file",
    };
    let mut after_signs = tail.split('@').skip(1).filter_map(|rest| rest.split('/').next());
    role == Role::Proxy
        || !is_surely_a_host
        || url[Position::AfterPath..].contains('@')
        || after_signs.any(|name| name == "localhost" || name.contains(['.', ':']))
}

/// Points the variables at the relay, and gives what it must serve. That is every proxy, with credentials or
/// not, because the requests for an index go through them too.
pub fn redirect(variables: &mut Variables, relay: SocketAddr, secret: &str) -> Vec<Upstream> {
    let mut upstreams = Vec::new();
    for (variable, value) in variables {
        let Some(role) = Role::of(variable) else { continue };
        let mut replace = |word: &str| {
            let mut url = role.parse(word)?.ok().filter(|url| role.knows(url.scheme()))?;
            let (login, number) = (Login::take(&mut url), upstreams.len());
            let prefix = format!("http://{relay}/{secret}/{number}");
            let replacement = match role {
                Role::Proxy => format!("http://{number}:{secret}@{relay}"),
                _ if login.is_some() => format!("{prefix}/index{}", url.path()),
                _ => return None,
            };
            upstreams.push(Upstream { variable: variable.clone(), role, url, login, prefix });
            Some(replacement)
        };
        let pieces = value.split_inclusive(role.separators()).map(|piece| {
            let word = piece.trim_end_matches(role.separators());
            replace(word).map_or_else(|| piece.to_owned(), |url| url + &piece[word.len()..])
        });
        *value = pieces.collect();
    }
    upstreams
}

/// The proxy that the package manager would use for this index.
pub fn proxy_for(index: &Upstream, variables: &Variables) -> reqwest::Result<Option<reqwest::Proxy>> {
    let first = |names: &[&str]| names.iter().find_map(|&name| variables.get(name).filter(|it| is_set(it)));
    let by_scheme: &[_] = if index.url.scheme() == "https" {
        &["https_proxy", "HTTPS_PROXY"]
    } else {
        &["http_proxy", "HTTP_PROXY"]
    };
    let url = match (index.role, first(&["PIP_PROXY"])) {
        (Role::PipIndex, Some(url)) => return reqwest::Proxy::all(url).map(Some),
        (Role::PipIndex, None) => first(by_scheme).or(first(&["all_proxy", "ALL_PROXY"])),
        (Role::NpmIndex, _) => {
            first(&["npm_config_https_proxy", "npm_config_proxy", "https_proxy", "HTTPS_PROXY"])
                .or(first(by_scheme))
        }
        _ if is_loopback(&index.url) => None,
        _ => first(by_scheme),
    };
    // reqwest knows no ports here, and takes `*` for names only.
    let port = format!(":{}", index.url.port_or_known_default().unwrap_or_default());
    let exempt =
        first(&NO_PROXY).into_iter().flat_map(|list| list.split(',')).map(|entry| match entry.trim() {
            "*" => "*,0.0.0.0/0,::/0",
            entry => entry.strip_suffix(&port).unwrap_or(entry).trim_start_matches("*."),
        });
    let exempt = reqwest::NoProxy::from_string(&exempt.collect::<Vec<_>>().join(","));
    url.map(|url| Ok(reqwest::Proxy::all(url)?.no_proxy(exempt))).transpose()
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    }
}

/// Keeps the relay's URLs from a proxy that an Environment sets, which could not reach them.
pub fn exempt_loopback(variables: &mut Variables) {
    variables.entry("NO_PROXY".to_owned()).or_default();
    for (_, list) in
        variables.iter_mut().filter(|(name, list)| NO_PROXY.contains(&name.as_str()) && *list != "*")
    {
        *list += if list.is_empty() { "127.0.0.1" } else { ",127.0.0.1" };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redirected(name: &str, value: &str) -> Result<String, String> {
        let mut variables = Variables::from([(name.to_owned(), value.to_owned())]);
        if have_credentials(&variables)? {
            redirect(&mut variables, ([127, 0, 0, 1], 1).into(), "s");
        }
        Ok(variables[name].replace("127.0.0.1:1", "R"))
    }

    #[test]
    fn every_form_of_a_password_is_replaced_and_the_rest_stays() {
        for (name, value, expected) in [
            ("PIP_INDEX_URL", "https://u:p%40w@h/simple/", "http://R/s/0/index/simple/"),
            (
                "PIP_EXTRA_INDEX_URL",
                "https://a.b/x@y  https://token@h",
                "https://a.b/x@y  http://R/s/0/index/",
            ),
            ("PIP_FIND_LINKS", "/wheels@2 http://:p@w@h/w?a=b", "/wheels@2 http://R/s/0/index/w"),
            ("npm_config_@a:registry", "https://u:pw@h/npm/", "http://R/s/0/index/npm/"),
            (NPM_SCOPES_VARIABLE, "@a:registry https://u:pw@h/", "@a:registry http://R/s/0/index/"),
            (
                "GOPROXY",
                "u:pw@a/go|https://u:pw@b,direct",
                "http://R/s/0/index/go|http://R/s/1/index/,direct",
            ),
            ("GOSUMDB", "h+1a+Ab/c https://u:pw@h/sum", "h+1a+Ab/c http://R/s/0/index/sum"),
            ("https_proxy", "u:pw@h:3128", "http://0:s@R"),
            ("ALL_PROXY", "socks5h://u:pw@h", "http://0:s@R"),
            ("npm_config_https_proxy", "https://u:pw@h", "http://0:s@R"),
            ("npm_config_registry", "http://u:pw@127.0.0.1:2/@a/", "http://R/s/0/index/@a/"),
            ("no_proxy", "a,b", "a,b"),
        ] {
            assert_eq!(redirected(name, value).unwrap(), expected);
        }
    }

    #[test]
    fn a_password_that_cannot_be_told_from_the_rest_is_refused_unseen() {
        for (name, value) in [
            ("PIP_INDEX_URL", "https://u:sesame/1@h/simple"),
            ("PIP_INDEX_URL", "https://u:1#sesame@h/simple"),
            ("PIP_INDEX_URL", "https://u:1/sesame@h/simple"),
            ("PIP_INDEX_URL", "https://u.v:/sesame/@h/simple"),
            ("PIP_INDEX_URL", "https://u:p@w/sesame@h/simple"),
            ("PIP_INDEX_URL", "https://u:1 sesame@h/simple"),
            ("npm_config_registry", "https://to.ken/sesame@h.test/"),
            ("GOPROXY", "https://12/sesame@h"),
            ("PIP_INDEX_URL", "ftp://u:sesame@h"),
            ("GOPROXY", "https://u:sesame,1@h"),
            ("HTTP_PROXY", "http://u:1/sesame@h"),
            ("HTTP_PROXY", "socks4://u:sesame@h"),
        ] {
            let message = redirected(name, value).unwrap_err();
            assert!(message.contains(name) && !message.contains("sesame"), "{message}");
        }
    }
}
