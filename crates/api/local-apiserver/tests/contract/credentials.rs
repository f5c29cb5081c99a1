use std::path::Path;

use http::Request;
use meitner_local_apiserver::{DATABASE, DataDir, Identity, LocalApiServer, NewCredential, backup};
use tempfile::tempdir;

use crate::support::*;

const SECRETS: &str = "/api/v1/namespaces/default/secrets";

fn new(name: &str, expires: &str) -> NewCredential {
    NewCredential { name: Some(name.into()), expires: Some(expires.into()) }
}

fn open(folder: &Path) -> LocalApiServer {
    let apiserver = LocalApiServer::open(&DataDir::open(folder).unwrap()).unwrap();
    apiserver.publish(([127, 0, 0, 1], 8443).into()).unwrap();
    apiserver
}

async fn names(apiserver: &LocalApiServer) -> Vec<String> {
    apiserver.credentials("default").await.unwrap().into_iter().map(|it| it.name).collect()
}

#[tokio::test]
async fn names_expiry_and_revocation_outlast_a_restart() {
    let folder = tempdir().unwrap();
    let first = open(folder.path());
    let mut tokens = Vec::new();
    for (name, expires) in [("kept", "1h"), ("revoked", "never"), ("short", "1ms")] {
        tokens.push(bearer(&first.issue("default", &new(name, expires)).await.unwrap().kubeconfig));
    }
    assert_eq!(first.revoke("default", Some("revoked")).await.unwrap(), 1);
    tokio::time::timeout(TIMEOUT, first.revoked(&tokens[2])).await.unwrap();
    first.close().await;

    let second = open(folder.path());
    let works: Vec<_> = tokens.iter().map(|token| second.authenticate(token).is_some()).collect();
    assert_eq!(works, [true, false, false]);
    let listed = second.credentials("default").await.unwrap();
    let listed: Vec<_> = listed.iter().map(|it| (it.name.as_str(), it.expired)).collect();
    assert_eq!(listed, [("kept", false), ("short", true)]);
    // An expired one gives up its name, and its token does not pass to the successor.
    second.issue("default", &new("short", "1h")).await.unwrap();
    assert_eq!(names(&second).await, ["kept", "short"]);
    assert!(second.authenticate(&tokens[2]).is_none());
}

#[tokio::test]
async fn bad_names_and_lifetimes_are_refused() {
    let apiserver = &Server::start().apiserver;
    let refusal = async |new| apiserver.issue("default", &new).await.err().unwrap().code;
    for name in ["", "..", "a/b", "a b", "a\n", "-a", "é", &"a".repeat(129)] {
        assert_eq!(refusal(new(name, "1h")).await, 400, "{name}");
    }
    for lifetime in ["", "0", "0s", "-1h", "1h ago", "30", "soon", "19000y", "99999999999999999999d"] {
        assert_eq!(refusal(new("ada", lifetime)).await, 400, "{lifetime}");
    }
    apiserver.issue("default", &new("ada@example.com", "1h30m")).await.unwrap();
    assert_eq!(refusal(new("ada@example.com", "1y")).await, 409);
    assert_eq!(apiserver.revoke("default", Some("")).await.unwrap_err().code, 404);
    assert_eq!(apiserver.credentials("absent").await.unwrap_err().code, 404);
    assert_eq!(names(apiserver).await, ["ada@example.com"]);
}

#[tokio::test]
async fn an_unfinished_write_ends_with_its_credential() {
    let server = Server::start();
    let kubeconfig = server.apiserver.issue("default", &new("ada", "1h")).await.unwrap().kubeconfig;
    let (reading, is_reading) = tokio::sync::oneshot::channel();
    let body = axum::body::Body::from_stream(futures::stream::once(async {
        reading.send(()).unwrap();
        std::future::pending::<std::io::Result<Vec<u8>>>().await
    }));
    let mut request = Request::post(SECRETS).body(body).unwrap();
    *request.headers_mut() = bearer(&kubeconfig);
    let revoke = async {
        is_reading.await.unwrap();
        server.apiserver.revoke("default", Some("ada")).await.unwrap();
    };
    let (response, ()) = tokio::join!(tower::ServiceExt::oneshot(server.apiserver.router(), request), revoke);
    assert_eq!(response.unwrap().status(), 401);
}

/// What version 0.1 stored for the namespace `default` and the tokens `first` and `second`.
const FORMAT_1: &str = r#"
    PRAGMA application_id = 1298491764; PRAGMA user_version = 1; PRAGMA journal_mode = WAL;
    CREATE TABLE objects (
        kind TEXT NOT NULL, namespace TEXT NOT NULL, name TEXT NOT NULL,
        revision INTEGER NOT NULL, facets TEXT NOT NULL, body BLOB NOT NULL,
        UNIQUE (kind, namespace, name)
    ) STRICT;
    CREATE INDEX event_age ON objects (revision) WHERE kind = 'events';
    CREATE TABLE credentials (hash BLOB PRIMARY KEY, namespace TEXT NOT NULL, uid TEXT NOT NULL) STRICT;
    CREATE INDEX credential_namespace ON credentials (namespace);
    CREATE TABLE clock (revision INTEGER NOT NULL) STRICT;
    INSERT INTO clock VALUES (2);
    INSERT INTO objects VALUES ('namespaces', '', 'default', 2, '{"labels":[],"fields":[]}', CAST(
        '{"apiVersion":"v1","kind":"Namespace","metadata":{"name":"default","resourceVersion":"2","uid":"u"}}' AS BLOB));
    INSERT INTO credentials VALUES
        (x'a7937b64b8caa58f03721bb6bacf5c78cb235febe0e70b1b84cd99541461a08e', 'default', 'u'),
        (x'16367aacb67a4a017c8da8ab95682ccb390863780f7114dda0a0e0c55644c7c4', 'default', 'u');
"#;

#[tokio::test]
async fn tokens_of_format_1_keep_working_and_can_be_listed_and_revoked() {
    let (original, restored) = (tempdir().unwrap(), tempdir().unwrap());
    rusqlite::Connection::open(original.path().join(DATABASE)).unwrap().execute_batch(FORMAT_1).unwrap();
    backup(original.path(), &restored.path().join(DATABASE)).unwrap();
    let (first, second) = (bearer("token: first"), bearer("token: second"));
    for folder in [original, restored] {
        let apiserver = open(folder.path());
        assert_eq!(names(&apiserver).await, ["token-16367aacb67a", "token-a7937b64b8ca"]);
        let listed = apiserver.credentials("default").await.unwrap();
        assert!(listed.iter().all(|it| it.expires.is_none() && !it.expired));
        assert_eq!(apiserver.authenticate(&first), Some(Identity::Tenant("default".into())));
        apiserver.revoke("default", Some("token-a7937b64b8ca")).await.unwrap();
        apiserver.close().await;

        let apiserver = open(folder.path());
        assert!(apiserver.authenticate(&first).is_none());
        let mut request = Request::get(SECRETS).body(axum::body::Body::empty()).unwrap();
        *request.headers_mut() = second.clone();
        assert_eq!(tower::ServiceExt::oneshot(apiserver.router(), request).await.unwrap().status(), 200);
    }
}
