//! The Kubernetes resource protocol on SQLite, for running without a cluster. What it serves and how it
//! differs from Kubernetes is in `docs/resource-api.md`.
//!
//! ```text
//! let api = LocalApiServer::open(&DataDir::open(path)?)?;       // in a test: LocalApiServer::temporary()?
//! let client = api.client();                              // in this process, with every right
//! let tls = api.publish(listener.local_addr())?;          // writes <data-dir>/kubeconfig
//! let router = api.router();                              // for the network; demands a token
//! ```

mod access;
mod api;
mod data_dir;
mod error;
mod kinds;
mod objects;
mod reserve;
mod selector;
mod shape;
mod store;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::Request;
use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode};
use meitner_control_api::{CredentialView, IssuedCredential};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use access::{Authority, Grants, Principal};
pub use access::{Identity, NewCredential};
pub use data_dir::DataDir;
pub use error::{Error, StatusError};
pub use reserve::{DISK_FULL, Loan, Reserve, is_disk_full};
pub use store::{DATABASE, backup};
use store::{Key, Store};

/// The admin kubeconfig's name inside the data folder.
pub const KUBECONFIG: &str = "kubeconfig";

/// A running store. Clones, clients and routers share it and keep it and its data folder open.
#[derive(Clone)]
pub struct LocalApiServer(Arc<Shared>);

struct Shared {
    store: Store,
    authority: Authority,
    grants: Grants,
    /// Given up by [`LocalApiServer::close`].
    folder: Mutex<Option<DataDir>>,
    address: Mutex<Option<SocketAddr>>,
    closed: CancellationToken,
    network_closing: CancellationToken,
}

impl LocalApiServer {
    /// Opens the store in `folder`, or makes one with the namespace `default`.
    pub fn open(folder: &DataDir) -> Result<Self, Error> {
        let (store, grants) = Store::open(folder, |tx| {
            objects::ensure_default_namespace(tx)?;
            Grants::load(tx.rows())
        })?;
        let closed = CancellationToken::new();
        Ok(Self(Arc::new(Shared {
            store,
            authority: Authority::open(folder)?,
            grants,
            folder: Mutex::new(Some(folder.clone())),
            address: Mutex::new(None),
            network_closing: closed.child_token(),
            closed,
        })))
    }

    /// A store in a [`DataDir::temporary`], for tests.
    pub fn temporary() -> Result<Self, Error> {
        Self::open(&DataDir::temporary()?)
    }

    /// A client with every right that needs no socket. Call it inside a runtime that outlives the client.
    pub fn client(&self) -> kube::Client {
        kube::Client::new(self.admin_router(), "default")
    }

    /// What [`LocalApiServer::client`] talks to, for wrapping in tower layers. It asks for no token, so it must
    /// never face the network.
    pub fn admin_router(&self) -> axum::Router {
        let shared = self.0.clone();
        axum::Router::new().fallback(async move |request: Request| {
            api::handle(&shared, Principal::admin(shared.closed.clone()), request).await
        })
    }

    /// The API for the network. It is a router's fallback, so other routes can be merged beside it;
    /// those must call [`LocalApiServer::authenticate`] themselves.
    pub fn router(&self) -> axum::Router {
        let shared = self.0.clone();
        axum::Router::new().fallback(async move |request: Request| {
            match shared.principal(request.headers()) {
                Some(principal) => api::handle(&shared, principal, request).await,
                None => StatusError::unauthorized().into_response(),
            }
        })
    }

    /// Makes the TLS settings for serving at `address`, and writes the admin's kubeconfig that points there.
    pub fn publish(&self, address: SocketAddr) -> Result<Arc<rustls::ServerConfig>, Error> {
        let authority = &self.0.authority;
        let tls = authority.server_config(address)?;
        let folder = self.0.folder.lock().clone();
        if let Some(folder) = folder {
            folder.write(KUBECONFIG, authority.admin_kubeconfig(address).as_bytes())?;
        }
        *self.0.address.lock() = Some(address);
        Ok(tls)
    }

    /// Who sent the bearer token in these headers.
    pub fn authenticate(&self, headers: &HeaderMap) -> Option<Identity> {
        self.0.principal(headers).map(|principal| principal.identity())
    }

    /// Resolves once the token in these headers no longer works: for ending a long response, such as
    /// followed logs.
    pub fn revoked(&self, headers: &HeaderMap) -> impl Future<Output = ()> + Send + use<> {
        let principal = self.0.principal(headers);
        async move {
            if let Some(principal) = principal {
                principal.revoked().await;
            }
        }
    }

    /// A kubeconfig with a new token for one namespace. It works until it expires or is revoked, or until that
    /// namespace is deleted. Needs [`LocalApiServer::publish`] first.
    pub async fn issue(&self, namespace: &str, new: &NewCredential) -> Result<IssuedCredential, StatusError> {
        let address =
            self.0.address.lock().ok_or_else(|| StatusError::internal("the API is not listening"))?;
        let (token, credential) = self.0.grants.issue(&self.0.store, namespace, new).await?;
        let kubeconfig =
            self.0.authority.kubeconfig(address, &format!("meitner-{namespace}"), namespace, &token);
        Ok(IssuedCredential { credential, kubeconfig })
    }

    pub async fn credentials(&self, namespace: &str) -> Result<Vec<CredentialView>, StatusError> {
        let key = Key::of_namespace(namespace);
        let list = self.0.store.read(move |rows| {
            rows.object(&key)?.ok_or_else(|| key.not_found())?;
            Grants::list(rows, &key.name)
        });
        list.await
    }

    /// Ends a namespace's credential of that name, or all, with their open watches. Says how many there were.
    pub async fn revoke(&self, namespace: &str, name: Option<&str>) -> Result<usize, StatusError> {
        let (grants, namespace, name) =
            (self.0.grants.clone(), namespace.to_owned(), name.map(str::to_owned));
        let revoke =
            self.0.store.write(move |tx| match (grants.revoke(tx, &namespace, name.as_deref())?, name) {
                (0, Some(name)) => {
                    let message = format!(
                        "namespace {namespace} has no credential named {name:?}; \
                     see `meitner tenant kubeconfig {namespace} --list`"
                    );
                    Err(StatusError::new(StatusCode::NOT_FOUND, "NotFound", message))
                }
                (count, _) => Ok(count),
            });
        revoke.await
    }

    /// Ends the watches of [`LocalApiServer::router`], now and from now on, so that its listener can drain.
    pub fn end_network_watches(&self) {
        self.0.network_closing.cancel();
    }

    /// Finishes the writes under way and lets go of the data folder. Clients that remain get errors.
    pub async fn close(&self) {
        self.0.closed.cancel();
        self.0.store.close().await;
        self.0.folder.lock().take();
    }
}

impl Shared {
    fn principal(&self, headers: &HeaderMap) -> Option<Principal> {
        let token = access::bearer_token(headers)?;
        let grant = if self.authority.is_admin(token) { None } else { Some(self.grants.find(token)?) };
        Some(Principal { grant, closing: self.network_closing.clone() })
    }
}
