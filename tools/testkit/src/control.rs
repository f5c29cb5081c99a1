//! The control API, as bytes.

use http::{Request, Response};
use http_body_util::BodyExt;
use kube::client::Body;

use crate::{Answer, Api, api::CONTROL, default_timeout};

impl Api {
    /// The head of an answer whose body may never end.
    pub async fn open(&self, request: Request<Vec<u8>>) -> Result<Response<Body>, String> {
        let sent = tokio::time::timeout(default_timeout(), self.once.send(request.map(Body::from))).await;
        sent.map_err(|late| late.to_string())?.map_err(|error| format!("{error:?}"))
    }

    /// Any answer from `/tenants` or another route of the control API, on one machine.
    pub async fn control(&self, method: &str, route: &str, body: &[u8]) -> Answer {
        let request = Request::builder().method(method).uri(format!("{CONTROL}{route}"));
        match self.open(request.body(body.to_vec()).unwrap()).await {
            Ok(response) => {
                let (head, body) = response.into_parts();
                let body =
                    tokio::time::timeout(default_timeout(), body.collect()).await.expect("an endless answer");
                body.map_or_else(Answer::none, |body| {
                    Answer::new(head.status, head.headers, &body.to_bytes())
                })
            }
            Err(error) => Answer::none(error),
        }
    }
}
