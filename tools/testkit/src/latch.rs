//! Holds a call or a build open for as long as a test likes, on one machine.

use tokio::net::{TcpListener, TcpStream};

use crate::{Tenant, default_timeout, zip};

/// Code connects to it, and goes on when the connection closes.
pub struct Latch(TcpListener);

impl Latch {
    /// On one machine the tests' tenants are granted this address, on which nothing else listens.
    pub const ADDRESS: &str = "127.0.0.77";

    pub async fn new() -> Self {
        Self(TcpListener::bind((Self::ADDRESS, 0)).await.unwrap())
    }

    pub fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    /// A script for the binary environment that waits here, and then prints `released`.
    pub fn script(&self) -> String {
        let port = self.port();
        format!("#!/bin/sh\nbash -c 'read line < /dev/tcp/{}/{port}'\nprintf released\n", Self::ADDRESS)
    }

    /// Creates a Package in the binary environment whose build waits here.
    pub async fn package(&self, tenant: &Tenant<'_>, name: &str) {
        let source = zip(&[("build.sh", self.script().as_bytes()), (name, b"")]);
        let literal = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, source);
        let spec = serde_json::json!({
            "environment": {"name": "binary", "namespace": tenant.name},
            "source": {"type": "literal", "literal": literal},
        });
        tenant.create("Package", name, serde_json::json!({"spec": spec})).await;
    }

    /// Waits for code to arrive. Drop the result to let it go on.
    pub async fn reached(&self) -> TcpStream {
        tokio::time::timeout(default_timeout(), self.0.accept())
            .await
            .expect("nothing reached the latch")
            .unwrap()
            .0
    }
}
