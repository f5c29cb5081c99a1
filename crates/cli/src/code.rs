//! From `--code`, `--src`, `--deploy` and `--oci` to a Package's archives.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Arg;
use futures::{Stream, TryStreamExt};
use meitner_resources::{Archive, OciArchive, Package};
use meitner_specs::{
    ArchiveSpec,
    pack::{LoneFile, pack},
};
use serde_json::Value;

use crate::{
    commands::archive::upload,
    flags::{Flags, repeated, switch, text},
    readiness,
    session::Session,
};

pub const INPUTS: [&str; 4] = ["code", "sourcearchive", "deployarchive", "oci"];

pub fn flags() -> [Arg; 8] {
    [
        text("code", "One file, or a URL, that is the function").conflicts_with("deployarchive"),
        repeated("sourcearchive", "Files, a zip or a URL to build").visible_alias("src").alias("source"),
        repeated("deployarchive", "Files, a zip or a URL to run as they are").visible_alias("deploy"),
        text("oci", "An OCI image that holds the code").conflicts_with_all(&INPUTS[..3]),
        text("srcchecksum", "The SHA-256 of the source's URL"),
        text("deploychecksum", "The SHA-256 of the deployment's URL"),
        switch("insecure", "Record no checksum for a URL"),
        text("buildcmd", "The build command [default: the environment's]"),
    ]
}

/// The archives that the flags name, packed and uploaded.
#[derive(Default)]
pub struct Code {
    source: Option<Archive>,
    deployment: Option<Archive>,
    /// With `--spec`, the ArchiveUploadSpecs that the archives refer to.
    pub upload_specs: Vec<Value>,
}

impl Code {
    pub async fn gather(session: &Session<'_>) -> Result<Self> {
        let flags = session.flags;
        let mut code = Self::default();
        if flags.given("sourcearchive") {
            code.source = Some(
                code.archive(session, flags.all("sourcearchive"), LoneFile::Zipped, "srcchecksum").await?,
            );
        }
        if let Some(image) = flags.get::<String>("oci") {
            let (image, digest) = image.split_once('@').unwrap_or((&image, ""));
            let oci = OciArchive { image: image.to_owned(), digest: digest.to_owned(), ..Default::default() };
            code.deployment = Some(Archive { type_: "oci".to_owned(), oci: Some(oci), ..Default::default() });
        } else if flags.given("code") {
            code.deployment =
                Some(code.archive(session, vec![flags.text("code")], LoneFile::Raw, "deploychecksum").await?);
        } else if flags.given("deployarchive") {
            let inputs = flags.all("deployarchive");
            code.deployment = Some(code.archive(session, inputs, LoneFile::Zipped, "deploychecksum").await?);
        }
        Ok(code)
    }

    /// New source leaves the deployment alone, so that the last good build serves until the next.
    /// A new deployment leaves the source alone, unless a build would then replace the deployment.
    pub fn apply(&self, flags: Flags, package: &mut Package) {
        let is_built = !matches!(package.status.build_status.as_str(), "pending" | "running" | "failed")
            && readiness::condition(&package.to_json(), "Ready").is_some_and(|ready| ready.is_true());
        let spec = &mut package.spec;
        let built_with = (spec.environment.name.clone(), spec.build_command.clone());
        flags.set("env", &mut spec.environment.name);
        flags.set("buildcmd", &mut spec.build_command);
        if let Some(deployment) = &self.deployment {
            spec.deployment = deployment.clone();
            if !is_built || built_with != (spec.environment.name.clone(), spec.build_command.clone()) {
                spec.source = Archive::default();
            }
        }
        if let Some(source) = &self.source {
            spec.source = source.clone();
        }
    }

    async fn archive(
        &mut self,
        session: &Session<'_>,
        inputs: Vec<String>,
        lone: LoneFile,
        checksum_flag: &str,
    ) -> Result<Archive> {
        if let Some(url) =
            inputs.iter().find(|input| input.starts_with("http://") || input.starts_with("https://"))
        {
            ensure!(inputs.len() == 1, "a URL cannot be packed together with other files");
            let sum = match session.flags.get::<String>(checksum_flag) {
                _ if session.flags.is_on("insecure") => String::new(),
                Some(sum) => sum.to_ascii_lowercase(),
                None => checksum_of(url)
                    .await
                    .with_context(|| format!("give --{checksum_flag}, or --insecure"))?,
            };
            return Ok(Archive::from_url(url, &sum));
        }
        if session.flags.given(checksum_flag) {
            warn!("--{checksum_flag} has an effect only on a URL");
        }
        let packed = pack(Path::new("."), &inputs, &[], lone)?;
        ensure!(packed.unmatched.is_empty(), "no file matches {}", packed.unmatched.join(", "));
        if session.is_offline() {
            let inputs =
                inputs.iter().map(|input| under_working_directory(input)).collect::<Result<Vec<_>>>()?;
            let spec = ArchiveSpec::new(&format!("{}-{}", session.flags.text("name"), suffix()), inputs);
            self.upload_specs.push(spec.to_json());
            return Ok(Archive::from_url(spec.url(), ""));
        }
        if let Some(literal) = packed.literal() {
            return Ok(literal);
        }
        let stored = upload(session.control().await?, &session.namespace().await?, packed.path()).await?;
        Ok(packed.at_url(stored.url))
    }
}

pub fn suffix() -> String {
    std::iter::repeat_with(fastrand::lowercase).take(4).collect()
}

/// Specs are checked in, so they name files by paths that hold on every machine.
fn under_working_directory(input: &str) -> Result<String> {
    let path = Path::new(input);
    let relative = path.strip_prefix(std::env::current_dir()?).unwrap_or(path);
    ensure!(
        relative.is_relative() && !relative.starts_with(".."),
        "{input} is outside the folder that holds ./specs; move it inside"
    );
    Ok(relative.to_string_lossy().into_owned())
}

/// A client for `url` that follows the proxy variables, except to this machine.
pub fn web_client(url: &str) -> Result<reqwest::Client> {
    let is_local =
        reqwest::Url::parse(url).is_ok_and(|url| url.host_str().is_some_and(meitner_api_client::is_loopback));
    let builder = reqwest::Client::builder().read_timeout(Duration::from_secs(60));
    Ok(if is_local { builder.no_proxy() } else { builder }.build()?)
}

pub async fn download(
    url: &str,
) -> Result<impl Stream<Item = std::io::Result<bytes::Bytes>> + Unpin + use<>> {
    let response = web_client(url)?.get(url).send().await.and_then(reqwest::Response::error_for_status);
    Ok(response.context("cannot download the archive")?.bytes_stream().map_err(std::io::Error::other))
}

async fn checksum_of(url: &str) -> Result<String> {
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    let mut chunks = download(url).await?;
    while let Some(chunk) = chunks.try_next().await? {
        digest.update(&chunk);
    }
    Ok(hex::encode(digest.finish()))
}
