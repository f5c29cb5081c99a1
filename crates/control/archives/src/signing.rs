//! The signatures that Fission's CLI puts on storage requests.

use axum::http::request::Parts;
use ring::{hkdf, hmac};

const MAX_SKEW_SECONDS: u64 = 60;

/// What a request says about its signature, which covers the body and so is checked last.
pub struct Signed {
    pub namespace: Option<String>,
    key: hmac::Key,
    head: String,
    minute: i64,
    signature: Vec<u8>,
}

fn key(secret: &[u8], purpose: &str) -> Option<hmac::Key> {
    let info = [purpose.as_bytes()];
    Some(
        hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(secret).expand(&info, hmac::HMAC_SHA256).ok()?.into(),
    )
}

impl Signed {
    pub fn read(secret: &[u8], request: &Parts) -> Option<Self> {
        let header = |name: &str| request.headers.get(name)?.to_str().ok();
        let time: i64 = header("x-fission-auth-timestamp")?.parse().ok()?;
        if time.abs_diff(jiff::Timestamp::now().as_second()) > MAX_SKEW_SECONDS {
            return None;
        }
        let namespace = header("x-fission-auth-namespace").filter(|it| !it.is_empty()).map(str::to_owned);
        let scope = namespace.as_ref().map(|namespace| format!(":{namespace}")).unwrap_or_default();
        Some(Self {
            key: key(secret, &format!("fission-internal-v1:storagesvc{scope}"))?,
            namespace,
            head: format!("{}\n{}", request.method, request.uri.path_and_query()?),
            minute: time - time % 60,
            signature: hex::decode(header("x-fission-auth-signature")?).ok().filter(|it| it.len() == 32)?,
        })
    }

    pub fn covers(&self, body_sha256: &str) -> bool {
        let text = format!("{}\n{body_sha256}\n{}", self.head, self.minute);
        hmac::verify(&self.key, text.as_bytes(), &self.signature).is_ok()
    }
}
