//! `meitner archive`, and the transfers that packages need.

use std::{io::Write, path::Path};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::Command;
use futures::{Stream, TryStreamExt};
use http::{Method, Request, header::CONTENT_LENGTH};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use indicatif::{ProgressBar, ProgressStyle};
use meitner_control_api::{Orphans, StoredArchive};
use tokio_util::io::ReaderStream;

use crate::{
    api::{found, segment, status_code},
    control::{self, Control, Route},
    flags::{group, output_format, switch, text, verb},
    output,
    session::Session,
};

pub fn command() -> Command {
    let id = || text("id", "The archive's id").required(true);
    let all = || switch("all-namespaces", "Of every namespace").short('A');
    group("archive", &["ar"], "Files in the tenant's archive store").subcommands([
        verb("upload", "Store a file", [text("name", "The file").value_name("FILE").required(true)]),
        verb("list", "List the archives", [output_format()]),
        verb("download", "Save an archive", [id(), text("output", "The file [default: the id]").short('o')]),
        verb("get-url", "Print the URL by which a package names it", [id()]),
        verb("delete", "Delete an archive", [id()]),
        verb("orphans", "List the archives of namespaces that are gone or have a new UID", [output_format()]),
        verb("attach", "After a restore, give Packages the orphaned archives that they name", [all()]),
        verb(
            "purge",
            "Delete the orphaned archives that no Package names",
            [all(), switch("force", "Also those that a Package names").short('f')],
        ),
    ])
}

pub async fn run(verb: &str, session: &Session<'_>) -> Result<()> {
    let (flags, id) = (session.flags, session.flags.text("id"));
    let (namespace, control) = (session.namespace().await?, session.control().await?);
    let all = Route::tenant(&namespace, "/archives");
    match verb {
        "upload" => {
            let stored = upload(control, &namespace, Path::new(&flags.text("name"))).await?;
            say!("File successfully uploaded with ID: {}", stored.id);
        }
        "list" => {
            let archives: Vec<StoredArchive> = control.get(&all).await?;
            if !output::structured(&flags.text("output"), &archives)? {
                output::table(
                    &["ID", "BYTES"],
                    archives.into_iter().map(|it| vec![it.id, it.size.to_string()]),
                );
            }
        }
        "download" => {
            let file =
                flags.get("output").unwrap_or_else(|| id.rsplit('/').next().unwrap_or_default().to_owned());
            save(&file, control::chunks(control.call(Method::GET, &one(&namespace, &id)).await?)).await?;
            say!("File download complete. File name: {file}");
        }
        "get-url" => {
            let archive = control.get::<Vec<StoredArchive>>(&all).await?.into_iter().find(|it| it.id == id);
            say!(
                "URL: {}",
                archive.with_context(|| format!("archive {id} in namespace {namespace} not found"))?.url
            );
        }
        "orphans" => list_orphans(session, &namespace).await?,
        "attach" => change_orphans(session, &namespace, Method::POST, "Attached").await?,
        "purge" => change_orphans(session, &namespace, Method::DELETE, "Deleted").await?,
        _ => {
            control.call(Method::DELETE, &one(&namespace, &id)).await?;
            say!("Deleted archive with id: {id}");
        }
    }
    Ok(())
}

/// Of every namespace, unless `-n` is given.
async fn list_orphans(session: &Session<'_>, namespace: &str) -> Result<()> {
    let mut path = "/orphans".to_owned();
    if session.flags.given("namespace") {
        path += &format!("?namespace={}", segment(namespace));
    }
    let all: Vec<Orphans> = session.control().await?.get(&Route::server(&path, namespace)).await?;
    if !output::structured(&session.flags.text("output"), &all)? {
        let row = |it: Orphans| {
            let needed = if it.problem.is_some() { "unknown".to_owned() } else { it.needed.to_string() };
            let rest = if it.expires { "deleted after a day" } else { "kept" }.to_owned();
            vec![it.namespace, it.uid, it.archives.to_string(), it.bytes.to_string(), needed, rest]
        };
        output::table(
            &["NAMESPACE", "UID", "ARCHIVES", "BYTES", "NEEDED", "UNNEEDED"],
            all.into_iter().map(row),
        );
    }
    Ok(())
}

async fn change_orphans(session: &Session<'_>, namespace: &str, method: Method, done: &str) -> Result<()> {
    let (mut path, is_all) =
        (format!("/orphans?force={}", session.flags.is_on("force")), session.flags.is_on("all-namespaces"));
    if !is_all {
        path += &format!("&namespace={}", segment(namespace));
    }
    let response = session.control().await?.call(method, &Route::server(&path, namespace)).await?;
    let all: Vec<Orphans> = control::read_json(response).await?;
    if all.is_empty() && is_all {
        say!("There are no orphaned archives");
    } else if all.is_empty() {
        say!("Namespace {namespace} has no orphaned archives; -A covers every namespace");
    }
    let mut problems = Vec::new();
    for Orphans { namespace, uid, archives, bytes, needed, problem, .. } in all {
        let kept = if needed > 0 { format!("; kept {needed} that Packages name") } else { String::new() };
        say!("{done} {archives} archives ({bytes} bytes) of namespace {namespace} (UID {uid}){kept}");
        problems.extend(problem.map(|problem| format!("namespace {namespace}: {problem}")));
    }
    ensure!(problems.is_empty(), "some archives were left as they are: {}", problems.join("; "));
    Ok(())
}

pub fn one(namespace: &str, id: &str) -> Route {
    Route::tenant(namespace, &format!("/archives/{}", segment(id)))
}

/// The id in a URL of the store, whatever its host: Fission's CLI makes its own URLs.
pub fn id_in(url: &str) -> Option<String> {
    let url = reqwest::Url::parse(url).ok().filter(|url| url.path().starts_with("/v1/archive"))?;
    url.query_pairs().find(|(key, _)| key == "id").map(|(_, id)| id.into_owned())
}

pub async fn is_stored(control: &Control, namespace: &str, url: &str) -> Result<bool> {
    let Some(id) = id_in(url) else { return Ok(false) };
    match found(control.call(Method::GET, &one(namespace, &id)).await) {
        // A user who may not ask may not upload either, but can still apply the rest.
        Err(error) if status_code(&error) == Some(403) => Ok(true),
        answer => Ok(answer?.is_some()),
    }
}

pub async fn upload(control: &Control, namespace: &str, path: &Path) -> Result<StoredArchive> {
    let metadata = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(metadata.is_file(), "{} is not a file", path.display());
    // A small request first, so that a large one is not sent only to learn that it needs a token.
    found(control.call(Method::GET, &Route::tenant(namespace, "")).await)?;
    let bar = if output::verbosity() > 0 { ProgressBar::new(metadata.len()) } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template("Uploading {bar:30} {bytes}/{total_bytes} {bytes_per_sec}")?);
    let request = || {
        let file = std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let bar = bar.clone();
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 256 << 10);
        let frames = chunks.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)).map_ok(Frame::data);
        Ok(Request::post("/")
            .header(CONTENT_LENGTH, metadata.len())
            .body(StreamBody::new(frames).boxed_unsync())?)
    };
    let response =
        control.send(&Route::tenant(namespace, &format!("/archives?size={}", metadata.len())), request).await;
    bar.finish_and_clear();
    control::read_json(response.context("the upload failed")?).await
}

/// Writes to the file, which appears only when whole, or with `""` to standard output.
pub async fn save(file: &str, chunks: impl Stream<Item = std::io::Result<Bytes>> + Unpin) -> Result<()> {
    let path = Path::new(file);
    let cannot_write = || format!("cannot write {file}");
    if file.is_empty() {
        return copy(chunks, |chunk| {
            output::write(chunk);
            Ok(())
        })
        .await;
    }
    // Renaming would replace /dev/null, a pipe or a link instead of writing to it.
    if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
        let mut target = std::fs::File::create(path).with_context(cannot_write)?;
        return copy(chunks, |chunk| target.write_all(chunk).with_context(cannot_write)).await;
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut draft = tempfile::NamedTempFile::new_in(folder).with_context(cannot_write)?;
    copy(chunks, |chunk| draft.write_all(chunk).with_context(cannot_write)).await?;
    draft.persist(path).map(drop).with_context(cannot_write)
}

async fn copy(
    mut chunks: impl Stream<Item = std::io::Result<Bytes>> + Unpin,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    while let Some(chunk) = chunks.try_next().await.context("the download broke off")? {
        write(&chunk)?;
    }
    Ok(())
}
