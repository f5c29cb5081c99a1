//! The client of the control API (see `meitner_control_api`).

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use meitner_api_client::ApiError;
use meitner_control_api::{Activity, OPERATOR_ACCOUNT, TOKEN_AUDIENCE, TOKEN_HEADER, base_path};
use meitner_resources::TENANT_ACCOUNT;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};
use tower::ServiceExt;

use crate::api::{Api, REQUEST_TIMEOUT, ServerError, segment, status_code};

pub type Body = UnsyncBoxBody<Bytes, std::io::Error>;

const LONGEST_LINE: usize = 1 << 20;

/// Not a `kube::Client`, whose request bodies cannot stream.
pub struct Control {
    service: meitner_api_client::Transport,
    pub api: Api,
    pub install_namespace: String,
    /// The token last used, with the tenant that it was got for.
    token: Mutex<Option<(String, String)>>,
}

/// What is asked, and of which tenant (`""` for the server as a whole).
#[derive(Clone)]
pub struct Route {
    tenant: String,
    path: String,
}

impl Route {
    /// `tenant` only says whose credentials to try if the caller is no operator.
    pub fn server(path: &str, tenant: &str) -> Self {
        Self { tenant: tenant.to_owned(), path: path.to_owned() }
    }

    pub fn tenant(tenant: &str, rest: &str) -> Self {
        Self::server(&format!("/tenants/{}{rest}", segment(tenant)), tenant)
    }

    pub fn function(tenant: &str, function: &str, rest: &str) -> Self {
        Self::tenant(tenant, &format!("/functions/{}{rest}", segment(function)))
    }
}

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn chunks(response: Response<Incoming>) -> impl Stream<Item = std::io::Result<Bytes>> + Unpin {
    response.into_body().into_data_stream().map_err(std::io::Error::other)
}

pub fn lines(response: Response<Incoming>) -> impl Stream<Item = Result<String>> + Unpin {
    let lines =
        FramedRead::new(StreamReader::new(chunks(response)), LinesCodec::new_with_max_length(LONGEST_LINE));
    lines.map(|line| line.context("the connection to the server broke"))
}

pub async fn read_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body = response.into_body().collect().await?.to_bytes();
    serde_json::from_slice(&body)
        .context("cannot read the server's answer; are the CLI and the server of one version?")
}

impl Control {
    pub fn new(config: &kube::Config, api: Api, install_namespace: String) -> Result<Self> {
        Ok(Self {
            service: meitner_api_client::transport(config)?,
            api,
            install_namespace,
            token: Mutex::default(),
        })
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &Route) -> Result<T> {
        let answer = async { read_json(self.call(Method::GET, route).await?).await };
        tokio::time::timeout(REQUEST_TIMEOUT, answer).await.context("the server did not answer")?
    }

    pub async fn activity(&self, tenant: &str) -> Result<Activity> {
        self.get(&Route::tenant(tenant, "/activity")).await
    }

    pub async fn call(&self, method: Method, route: &Route) -> Result<Response<Incoming>> {
        self.send(route, || Ok(Request::builder().method(method.clone()).body(whole(""))?)).await
    }

    /// `request` is called again if the server turns out to want a token.
    pub async fn send(
        &self,
        route: &Route,
        request: impl Fn() -> Result<Request<Body>>,
    ) -> Result<Response<Incoming>> {
        let known = self.token.lock().clone();
        let known = known.filter(|(tenant, _)| *tenant == route.tenant).map(|(_, token)| token);
        match self.send_once(route, request()?, known.as_deref()).await {
            Err(error) if status_code(&error) == Some(401) => {
                let token = self.new_token(&route.tenant).await?;
                *self.token.lock() = Some((route.tenant.clone(), token.clone()));
                self.send_once(route, request()?, Some(&token)).await
            }
            answer => answer,
        }
    }

    async fn send_once(
        &self,
        route: &Route,
        mut request: Request<Body>,
        token: Option<&str>,
    ) -> Result<Response<Incoming>> {
        *request.uri_mut() =
            format!("{}{}", base_path(&segment(&self.install_namespace)), route.path).parse()?;
        if let Some(token) = token {
            request.headers_mut().insert(TOKEN_HEADER, token.parse()?);
        }
        if crate::output::verbosity() > 1 {
            progress!("{} {}", request.method(), request.uri());
        }
        let response = self.service.clone().oneshot(request).await;
        let response = response.map_err(|error| self.api.explain(ApiError::transport(&*error)))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let document: Value = read_json(response).await.unwrap_or_default();
        if let Some(message) = document["error"].as_str() {
            return Err(ServerError { code: status.as_u16(), message: message.to_owned() }.into());
        }
        // Not Meitner's answer but that of the API server in front of it.
        let message = document["message"].as_str().map_or_else(|| status.to_string(), str::to_owned);
        if status == StatusCode::UNAUTHORIZED {
            return Err(anyhow!("the server does not accept the kubeconfig's credentials: {message}"));
        }
        if status == StatusCode::FORBIDDEN {
            let message = format!(
                "you have no rights to reach Meitner in namespace {}: {message}",
                self.install_namespace
            );
            return Err(ServerError { code: status.as_u16(), message }.into());
        }
        Err(anyhow!(
            "Meitner does not answer in namespace {}: {message}. Is it running there? --meitner-namespace names another",
            self.install_namespace
        ))
    }

    async fn new_token(&self, tenant: &str) -> Result<String> {
        let ask = json!({
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenRequest",
            "spec": {"audiences": [TOKEN_AUDIENCE], "expirationSeconds": 600},
        });
        let mut refusal = None;
        let accounts = [(self.install_namespace.as_str(), OPERATOR_ACCOUNT), (tenant, TENANT_ACCOUNT)];
        for (namespace, account) in accounts.into_iter().filter(|(namespace, _)| !namespace.is_empty()) {
            let path = format!("/api/v1/namespaces/{}/serviceaccounts/{account}/token", segment(namespace));
            match self.api.send(Method::POST, &path, Some(&ask)).await {
                Ok(answer) => return Ok(answer["status"]["token"].as_str().unwrap_or_default().to_owned()),
                Err(error) if status_code(&error).is_none() => return Err(error),
                Err(error) => refusal = Some(error),
            }
        }
        let refusal = refusal.unwrap_or_else(|| anyhow!("no namespace was named"));
        Err(match status_code(&refusal) {
            // The account exists for as long as the namespace is a tenant.
            Some(404) => ServerError { code: 404, message: meitner_control_api::not_a_tenant(tenant) }.into(),
            Some(401) => refusal,
            _ => refusal.context(format!(
                "you have no rights to functions in namespace {tenant}; ask for the `edit` role there"
            )),
        })
    }
}
