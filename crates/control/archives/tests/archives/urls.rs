//! Code from URLs: the cache, checksums, and the guard, on listeners of the test's own.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{Router, response::Redirect, routing::get};
use meitner_archives::Archives;
use meitner_limits::Egress;
use meitner_resources::Archive;

use crate::world::{World, listen, sha256};

fn counting() -> (Router, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    (Router::new().route("/code", get(async move || format!("call {}", counted.fetch_add(1, SeqCst)))), calls)
}

#[tokio::test]
async fn a_url_is_downloaded_once_unless_it_is_asked_for_afresh() {
    let (world, (router, calls)) = (World::new(), counting());
    let (address, _server) = listen(router.route("/moved", get(async || Redirect::to("/code")))).await;
    let archive = Archive::from_url(format!("http://{address}/moved"), "");
    let (first, second) = tokio::join!(world.fetch(&archive), world.fetch(&archive));
    drop((first.unwrap(), second.unwrap()));
    assert_eq!(std::fs::read(&world.fetch(&archive).await.unwrap().path).unwrap(), b"call 0");
    assert_eq!(calls.load(SeqCst), 1);
    let fresh = world.archives.fetch_afresh(&world.tenant().await, &archive).await.unwrap();
    assert_eq!(fresh.sha256, sha256(b"call 1"));
}

#[tokio::test]
async fn the_cache_is_bounded_and_keeps_what_is_in_use() {
    let world = World::new();
    let held = world.fetch(&Archive::from_literal("held".into())).await.unwrap();
    for number in 0..50 {
        world.fetch(&Archive::from_literal(vec![number])).await.unwrap();
    }
    assert!(held.path.exists() && world.scratch_files() <= 34);
}

#[tokio::test]
async fn failures_name_their_cause_hide_the_query_and_are_not_remembered() {
    let (world, (router, _)) = (World::new(), counting());
    let (address, _server) = listen(router.route("/loop", get(async || Redirect::to("/loop")))).await;
    let at = |path: &str, sum: &str| Archive::from_url(format!("http://{address}/{path}?token=hush"), sum);
    let second_call = at("code", &sha256(b"call 1").to_uppercase());
    for (archive, cause) in
        [(&second_call, &*sha256(b"call 0")), (&at("none", ""), "404"), (&at("loop", ""), "redirects")]
    {
        let refusal = world.refusal(archive).await.message;
        assert!(refusal.contains(cause) && !refusal.contains("hush"), "{refusal}");
    }
    assert_eq!(world.scratch_files(), 0);
    assert!(world.fetch(&second_call).await.is_ok());
}

#[tokio::test]
async fn the_hosts_services_and_files_are_out_of_reach_but_for_grants() {
    let (mut world, (router, calls)) = (World::new(), counting());
    let (own, _own) = listen(router).await;
    let file = world.folder.path().join("private");
    std::fs::write(&file, "private").unwrap();
    let (file, port) = (format!("file://{}", file.display()), own.port());
    let redirect = |to: String| get(async move || Redirect::to(&to));
    let detours = Router::new()
        .route("/own", redirect(format!("http://{own}/code")))
        .route("/file", redirect(file.clone()));
    let (detour, _detour) = listen(detours).await;
    let mut settings = world.settings();
    settings.default_limits.egress = Egress::parse(&detour.to_string()).unwrap();
    world.archives = Archives::open(settings).unwrap();
    let cure = format!(
        "own machine. The operator can grant it: `meitner tenant set default --egress {detour},{own}`"
    );
    let image = serde_json::json!({"type": "oci", "oci": {"image": format!("{own}/code:1")}});
    assert!(world.refusal(&serde_json::from_value(image).unwrap()).await.message.contains(&cure));
    for (url, cause) in [
        (format!("http://{own}/code"), &*cure),
        (format!("http://localhost:{port}/code"), &cure),
        (format!("http://0x7f000001:{port}/code"), &cure),
        (format!("http://[::ffff:127.0.0.1]:{port}/code"), &cure),
        (format!("http://localhost:{}/own", detour.port()), &cure),
        (format!("http://{detour}/file"), "http or https"),
        (file, "http or https"),
    ] {
        let refusal = world.refusal(&Archive::from_url(&url, "")).await.message;
        assert!(refusal.contains(cause), "{url}: {refusal}");
    }
    assert_eq!(calls.load(SeqCst), 0);
}
