//! The store's HTTP API.

mod discovery;
mod protobuf;
mod request;
mod table;
mod view;
mod watch;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_TYPE, RETRY_AFTER, WARNING};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use request::{Payload, Query, Target};
use view::View;

use crate::Shared;
use crate::access::Principal;
use crate::error::{ApiResult, StatusError};
use crate::objects::{self, Edit, Options, Written};
use crate::selector::Selector;
use crate::store::{Key, Rows, Transaction};

pub(crate) async fn handle(shared: &Arc<Shared>, principal: Principal, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let call = ApiRequest { shared: shared.clone(), principal, query: Query::of(&parts), parts };
    let mut response = call.route(body).await.unwrap_or_else(IntoResponse::into_response);
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

struct ApiRequest {
    shared: Arc<Shared>,
    principal: Principal,
    parts: Parts,
    query: Query,
}

impl ApiRequest {
    async fn route(self, body: Body) -> ApiResult<Response> {
        if self.parts.headers.contains_key("impersonate-user") {
            return Err(StatusError::forbidden(
                "impersonation needs a cluster; use `meitner tenant kubeconfig`",
            ));
        }
        let decode = |segment| percent_encoding::percent_decode_str(segment).decode_utf8_lossy().into_owned();
        let segments: Vec<_> =
            self.parts.uri.path().split('/').filter(|s| !s.is_empty()).map(decode).collect();
        let segments: Vec<_> = segments.iter().map(String::as_str).collect();
        let is_watch = self.query.flag("watch") && self.parts.method == Method::GET;
        let slot = self.principal.grant.as_ref().map(|grant| grant.admit(is_watch)).transpose()?;
        let Some(target) = Target::parse(&segments) else {
            return match (self.parts.method.as_str(), &segments[..]) {
                ("POST", ["apis", discovery::AUTHORIZATION, "v1", discovery::ACCESS_REVIEWS]) => {
                    discovery::review(&self.principal, &self.payload(body).await?)
                }
                ("GET", path) => discovery::document(path).ok_or_else(StatusError::no_such_path),
                _ => Err(StatusError::no_such_path()),
            };
        };
        let verb = target.verb(&self.parts.method, &self.query)?;
        let selector = self.query.selector(target.key.kind)?;
        self.authorize(verb, &target.key, &selector)?;
        match verb {
            "get" => self.get(target.key).await,
            "list" => self.list(target.key, selector).await,
            "watch" => watch::start(self, target.key, selector, slot).await,
            "delete" | "deletecollection" => {
                self.delete(target.key, selector, self.payload(body).await?).await
            }
            _ => self.save(verb, target, self.payload(body).await?).await,
        }
    }

    fn authorize(&self, verb: &str, key: &Key, selector: &Selector) -> ApiResult<()> {
        let name = if key.name.is_empty() { selector.exact_name().unwrap_or_default() } else { &key.name };
        let Some(grant) = self.principal.grant.as_ref() else { return Ok(()) };
        if self.principal.may(verb, key.kind, &key.namespace, name) {
            return Ok(());
        }
        let place = match key.namespace.as_str() {
            "" => "at the cluster scope".to_owned(),
            namespace => format!("in namespace {namespace:?}"),
        };
        let (kind, own) = (key.kind, &grant.namespace);
        Err(StatusError::forbidden(format!(
            "cannot {verb} {kind} {place}: these credentials are for what is inside namespace {own:?} alone"
        )))
    }

    /// An upload ends with its credential, or it would hold a slot that the namespace's others need.
    async fn payload(&self, body: Body) -> ApiResult<Payload> {
        tokio::select! {
            payload = Payload::read(&self.parts, body) => payload,
            () = self.principal.revoked() => Err(StatusError::unauthorized()),
        }
    }

    async fn store_permit(&self) -> Option<tokio::sync::SemaphorePermit<'_>> {
        self.principal.grant.as_ref()?.store_permit().await
    }

    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(Rows) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let (_permit, grant) = (self.store_permit().await, self.principal.grant.clone());
        let checked = move |rows: Rows| {
            grant.map(|grant| grant.verify(rows)).transpose()?;
            work(rows)
        };
        self.shared.store.read(checked).await
    }

    async fn write<T: Send + 'static>(
        &self,
        dry_run: bool,
        work: impl FnOnce(&mut Transaction) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let dry_run = self.query.dry_run()? || dry_run;
        let (_permit, grant) = (self.store_permit().await, self.principal.grant.clone());
        let checked = move |tx: &mut Transaction| {
            grant.map(|grant| grant.verify(tx.rows())).transpose()?;
            if dry_run { tx.attempt(true, work) } else { work(tx) }
        };
        self.shared.store.write(checked).await
    }

    fn view(&self, key: &Key) -> ApiResult<View> {
        View::negotiate(key.kind, &self.parts.headers, &self.query)
    }

    async fn get(&self, key: Key) -> ApiResult<Response> {
        let view = self.view(&key)?;
        let body = self.read(move |rows| view.one(&rows.body(&key)?.ok_or_else(|| key.not_found())?)).await?;
        Ok(json_response(StatusCode::OK, body))
    }

    /// Always the newest state and all of it, which the protocol allows whatever `limit` says.
    async fn list(&self, key: Key, selector: Selector) -> ApiResult<Response> {
        if !self.query.text("continue").is_empty() {
            return Err(StatusError::bad_request(
                "this server never splits a list; list again without `continue`",
            ));
        }
        let (view, wanted) = (self.view(&key)?, self.query.number("resourceVersion")?);
        let exact = self.query.text("resourceVersionMatch") == "Exact";
        let body = self.read(move |rows| {
            let revision = rows.revision()?;
            if exact && wanted != revision {
                return Err(StatusError::expired(wanted));
            }
            let mut list = view.list(revision);
            rows.scan(key.kind, &key.namespace, &selector, |_, body| list.push(body))?;
            Ok(list.finish())
        });
        Ok(json_response(StatusCode::OK, body.await?))
    }

    async fn save(
        &self,
        verb: &str,
        Target { key, status }: Target,
        payload: Payload,
    ) -> ApiResult<Response> {
        let view = self.view(&key)?;
        let options = Options {
            validation: self.query.field_validation()?,
            quota: self.principal.grant.is_some(),
            grants: self.shared.grants.clone(),
        };
        let kind = key.kind;
        let (code, Written { body, warnings }) = if verb == "create" {
            let object = payload.object(kind)?;
            let create =
                move |tx: &mut Transaction| objects::create(tx, kind, &key.namespace, object, &options);
            (StatusCode::CREATED, self.write(false, create).await?)
        } else {
            let edit = if verb == "patch" {
                Edit::Patch(payload.patch(kind)?)
            } else {
                Edit::Replace(payload.object(kind)?)
            };
            (
                StatusCode::OK,
                self.write(false, move |tx| objects::update(tx, &key, edit, status, &options)).await?,
            )
        };
        let mut response = json_response(code, view.one(&body)?);
        for warning in warnings {
            let text: String = warning.chars().filter(|c| matches!(c, ' '..='~')).take(256).collect();
            let quoted = text.replace('\\', "\\\\").replace('"', "\\\"");
            if let Ok(value) = HeaderValue::try_from(format!("299 - \"{quoted}\"")) {
                response.headers_mut().append(WARNING, value);
            }
        }
        Ok(response)
    }

    async fn delete(&self, key: Key, selector: Selector, payload: Payload) -> ApiResult<Response> {
        let (expected, dry_run) = payload.delete_options()?;
        let (view, grants) = (self.view(&key)?, self.shared.grants.clone());
        let body = self.write(dry_run, move |tx| {
            if !key.name.is_empty() {
                return Ok(serde_json::to_vec(&objects::delete(tx, &key, &expected, &grants)?)?);
            }
            let mut list = view.list(tx.rows().revision()?);
            tx.rows().scan(key.kind, &key.namespace, &selector, |_, body| list.push(body))?;
            for key in tx.rows().keys(key.kind, &key.namespace, &selector)? {
                objects::delete(tx, &key, &expected, &grants)?;
            }
            Ok(list.finish())
        });
        Ok(json_response(StatusCode::OK, body.await?))
    }
}

fn json_response(code: StatusCode, body: impl Into<Body>) -> Response {
    (code, [(CONTENT_TYPE, HeaderValue::from_static("application/json"))], body.into()).into_response()
}
