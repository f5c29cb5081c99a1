//! Builds use indexes and proxies that want a password, and never see it.

use std::process::Stdio;

use base64::{Engine, prelude::BASE64_STANDARD};
use meitner_testkit::{Output, Platform, Setup, Tenant, check, eventually, setup, zip};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

const LOGIN: &str = "me:open%40sesame";

/// Builds, and then prints the password wherever it finds it.
const BUILD_AND_LOOK: &str = r#"#!/bin/sh
set -e
build
{
    env
    cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline || true
    find "$HOME" "$DEPLOY_PKG" ${PIP_FIND_LINKS:-} -type f -exec cat {} + || true
} 2>/dev/null | grep -ao 'sesam[e]' || true
"#;

struct Mocks {
    ports: Value,
    _process: tokio::process::Child,
}

impl Mocks {
    /// Also gives a server's setup that trusts the mocks, and has none of this machine's indexes and proxies.
    async fn start() -> (Self, Setup) {
        let mut setup = setup!();
        let (certificate, key) = (setup.work_dir().join("certificate.pem"), setup.work_dir().join("key.pem"));
        let mut openssl = setup.command("openssl");
        openssl.args(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=mock".split(' '),
        );
        openssl.args(["-addext", "subjectAltName=IP:127.0.0.1,DNS:public.test,DNS:private.test"]);
        openssl.arg("-out").arg(&certificate).arg("-keyout").arg(&key);
        Output::of(openssl).await.ok();

        let mut python = tokio::process::Command::from(setup.command("python3"));
        python.args(["-c", include_str!("private_indexes.py")]).arg(&certificate).arg(key);
        let python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut process = python.kill_on_drop(true).spawn().unwrap();
        let ports =
            BufReader::new(process.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();

        let is_setting = |name: &str| {
            let name = name.to_uppercase();
            name.ends_with("PROXY") || name.ends_with("_CA_BUNDLE") || name.starts_with("NPM_CONFIG_")
        };
        let pip = ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"].map(str::to_owned);
        for name in std::env::vars().map(|(name, _)| name).filter(|name| is_setting(name)).chain(pip) {
            setup = setup.env(&name, "");
        }
        for name in ["SSL_CERT_FILE", "PIP_CERT", "npm_config_cafile"] {
            setup = setup.env(name, &certificate);
        }
        let npmrc = setup.write("npmrc", "");
        let setup = setup.env("PIP_CONFIG_FILE", "/dev/null").env("NPM_CONFIG_USERCONFIG", npmrc);
        let setup = setup.env("GOENV", "off").env("GOSUMDB", "off").env("PIP_RETRIES", "0");
        (Self { ports: serde_json::from_str(&ports).unwrap(), _process: process }, setup)
    }

    fn index(&self, path: &str) -> String {
        format!("https://{LOGIN}@127.0.0.1:{}{path}", self.ports["index"])
    }

    fn proxy(&self, scheme: &str) -> String {
        format!("{scheme}://{LOGIN}@127.0.0.1:{}", self.ports[scheme])
    }
}

async fn start_build<'a>(platform: &'a Platform, language: &str, files: &[(&str, &str)]) -> Tenant<'a> {
    let tenant = platform.tenant("shop").await;
    tenant.environment(language, 0).await;
    let files: Vec<_> = files.iter().map(|(name, text)| (*name, text.as_bytes())).collect();
    platform.setup.write("source.zip", zip(&files));
    tenant
        .cli(&format!("pkg create --name p --env {language} --src source.zip --buildcmd ./run --no-wait"))
        .await
        .ok();
    tenant
}

/// The build's log, which holds no password.
async fn build(platform: &Platform, language: &str, files: &[(&str, &str)], expected: &str) -> String {
    let tenant = start_build(platform, language, files).await;
    let is_over = |status: &Value| status["buildstatus"] == "succeeded" || status["buildstatus"] == "failed";
    let status = async || check(tenant.get("packages/p").await["status"].take(), is_over);
    let status =
        meitner_testkit::eventually_within(std::time::Duration::from_secs(600), "the build", status).await;
    let log = status["buildlog"].as_str().unwrap_or_default().to_owned();
    assert_eq!(status["buildstatus"], expected, "{log}");
    for text in [status.to_string(), platform.log()] {
        assert!(
            !text.contains("sesame") && !text.contains(&BASE64_STANDARD.encode("me:open@sesame")),
            "{text}"
        );
    }
    log
}

async fn pip_installs(setup: Setup) {
    let files = [("run", BUILD_AND_LOOK), ("requirements.txt", "greeting")];
    let log = build(&setup.start().await, "python", &files, "succeeded").await;
    assert!(log.contains("Successfully installed greeting-1.0"), "{log}");
}

async fn npm_installs(setup: Setup, names: &[&str]) {
    let dependencies: Value = names.iter().map(|&name| (name, "1.0.0")).collect();
    let manifest = json!({"dependencies": dependencies}).to_string();
    // npm reads this host as "the configured registry".
    let locked =
        json!({"version": "1.0.0", "resolved": "https://registry.npmjs.org/locked/-/locked-1.0.0.tgz"});
    let lock = json!({"lockfileVersion": 3, "packages": {"node_modules/locked": locked}}).to_string();
    let files = [("run", BUILD_AND_LOOK), ("package.json", &manifest), ("package-lock.json", &lock)];
    let log = build(&setup.start().await, "node", &files, "succeeded").await;
    assert!(log.contains(&format!("added {} package", names.len())), "{log}");
}

/// Compiles nothing, which would take a minute with an empty cache.
async fn go_downloads(setup: Setup) {
    let script =
        BUILD_AND_LOOK.replace("\nbuild\n", "\ngo mod download\ncp -R . \"$DEPLOY_PKG\"\ncat go.sum\n");
    let files = [("run", &*script), ("go.mod", "module f\ngo 1.18\nrequire example.test/greeting v1.0.0\n")];
    let log = build(&setup.start().await, "go", &files, "succeeded").await;
    assert!(log.contains("example.test/greeting v1.0.0"), "{log}");
}

#[tokio::test]
async fn pip_uses_a_private_index_whose_settings_lie_in_a_folder_that_builds_see() {
    let (mocks, setup) = Mocks::start().await;
    let file = setup.write("wheels/pip.conf", format!("[global]\nindex-url = {}\n", mocks.index("/simple")));
    pip_installs(setup.env("PIP_FIND_LINKS", file.parent().unwrap()).env("PIP_CONFIG_FILE", file)).await;
}

#[tokio::test]
async fn npm_uses_private_registries() {
    let (mocks, setup) = Mocks::start().await;
    let scoped = mocks.index("/team/").replace(LOGIN, "${LOGIN}");
    setup.write("npmrc", format!("; ours\n@team:registry = \"{scoped}\"\n"));
    let setup = setup.env("LOGIN", LOGIN).env("npm_config_registry", mocks.index("/npm/"));
    npm_installs(setup, &["greeting", "@team/greeting", "locked"]).await;
}

#[tokio::test]
async fn go_uses_the_second_of_two_private_proxies() {
    let (mocks, setup) = Mocks::start().await;
    go_downloads(setup.env("GOPROXY", format!("{},{}", mocks.index("/empty"), mocks.index("/go")))).await;
}

#[tokio::test]
async fn pip_npm_and_go_use_a_proxy_with_a_password() {
    for (variable, scheme) in [("HTTPS_PROXY", "http"), ("PIP_PROXY", "https"), ("ALL_PROXY", "socks5")] {
        let (mocks, setup) = Mocks::start().await;
        pip_installs(
            setup.env(variable, mocks.proxy(scheme)).env("PIP_INDEX_URL", "https://public.test/simple"),
        )
        .await;
    }
    for registry in ["http://public.test/npm/", "https://public.test/npm/"] {
        let (mocks, setup) = Mocks::start().await;
        setup.write("npmrc", format!("https-proxy={}\nregistry={registry}\n", mocks.proxy("http")));
        npm_installs(setup, &["greeting"]).await;
    }
    let (mocks, setup) = Mocks::start().await;
    go_downloads(setup.env("https_proxy", mocks.proxy("http")).env("GOPROXY", "https://public.test/go"))
        .await;
}

#[tokio::test]
async fn a_private_index_is_reached_through_a_proxy_with_a_password() {
    for (variable, scheme) in [("HTTPS_PROXY", "https"), ("PIP_PROXY", "http")] {
        let (mocks, setup) = Mocks::start().await;
        let index = format!("{scheme}://{LOGIN}@private.test/simple/");
        pip_installs(setup.env(variable, mocks.proxy("http")).env("PIP_INDEX_URL", index)).await;
    }
}

#[tokio::test]
async fn a_wrong_password_an_unknown_certificate_and_an_unreadable_url_are_explained() {
    let files = [("run", BUILD_AND_LOOK), ("requirements.txt", "greeting")];
    for (password, is_trusted, expected) in [
        ("wrong-sesame", true, "PIP_INDEX_URL refused the credentials"),
        ("open%40sesame", false, "invalid peer certificate"),
        ("open/sesame", true, "percent-encode"),
    ] {
        let (mocks, mut setup) = Mocks::start().await;
        setup.env.retain(|(name, _)| is_trusted || !name.contains("CERT"));
        let setup = setup.env("PIP_INDEX_URL", mocks.index("/simple").replace("open%40sesame", password));
        let log = build(&setup.start().await, "python", &files, "failed").await;
        assert!(log.contains(expected), "{log}");
    }
}

#[tokio::test]
async fn pages_of_an_index_that_show_the_password_are_not_passed_on() {
    let (mocks, mut setup) = Mocks::start().await;
    let indexes = [
        ("node", "npm_config_registry", "/npm", "auth auth/team auth%2fteam profile login"),
        ("python", "PIP_INDEX_URL", "/simple", "profile/"),
        ("go", "GOPROXY", "/go", "auth"),
    ];
    for (_, variable, path, _) in indexes {
        setup = setup.env(variable, mocks.index(path));
    }
    let platform = setup.start().await;
    for (language, variable, _, paths) in indexes {
        let script = format!(
            "#!/bin/sh\nset -e\nfor path in {paths}; do curl -q -sSL \"${variable}/$path\"; done\ncp -R . \"$DEPLOY_PKG\"\n"
        );
        let log = build(&platform, language, &[("run", &script), ("other", "")], "succeeded").await;
        assert!(log.contains("may read only") || log.contains("<!DOCTYPE html>"), "{log}");
    }
}

#[tokio::test]
async fn the_relay_serves_only_its_build_and_only_the_index_and_the_proxy() {
    const ASK: &str = r#"#!/bin/sh
ask() { name=$1; shift; echo "$name=$(curl -q -sS --path-as-is -o /tmp/body -w '%{http_code}' "$@")"; cat /tmp/body; }
root=${PIP_INDEX_URL%/simple} address=${HTTP_PROXY#*@}
ask page "$PIP_INDEX_URL/greeting/"
ask absent "$PIP_INDEX_URL/absent/"
ask beside "$root/account"
ask above "$PIP_INDEX_URL/..%2faccount"
ask write -X PUT "$PIP_INDEX_URL/greeting/"
ask stranger "http://$address/wrong/1/index/simple/greeting/"
ask proxied -x "$HTTP_PROXY" http://public.test/simple/greeting/
ask error -x "$HTTP_PROXY" http://public.test/absent
ask trace -x "$HTTP_PROXY" -X TRACE http://public.test/
ask anonymous -x "http://0:wrong@$address" http://public.test/simple/greeting/
echo "relay=$address"
cp -R . "$DEPLOY_PKG"
"#;
    let (mocks, setup) = Mocks::start().await;
    let setup = setup.env("PIP_INDEX_URL", mocks.index("/simple")).env("HTTP_PROXY", mocks.proxy("http"));
    let platform = setup.start().await;
    let log = build(&platform, "python", &[("run", ASK), ("main.py", "")], "succeeded").await;
    let expected = "page=200 absent=404 beside=404 above=404 write=405 stranger=404 \
                    proxied=200 error=404 trace=405 anonymous=407";
    assert!(expected.split(' ').all(|answer| log.contains(answer)), "{log}");

    let port: u16 = log.split_once("relay=127.0.0.1:").unwrap().1.lines().next().unwrap().parse().unwrap();
    let bind = async || std::net::TcpListener::bind(("127.0.0.1", port)).map_err(|error| error.to_string());
    eventually("the relay to give up its port", bind).await;
}
