//! The plain HTTP port: readiness for the kubelet, and the calls that Fission's servers make to their sidecar.

use std::{convert::Infallible, future::ready, io, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Empty;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::watch, time::timeout};

use crate::{
    READY_PATH,
    session::serve_each,
    wire::{Phase, State},
};

pub(crate) async fn serve(listener: TcpListener, state: watch::Receiver<State>) {
    serve_each(listener, |stream| {
        let state = state.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let mut response = Response::new(Empty::<Bytes>::new());
            *response.status_mut() = match request.uri().path() {
                // An open socket holds a lease on the instance, so there is nothing to record.
                "/wsevent/start" | "/wsevent/end" => StatusCode::OK,
                READY_PATH if state.borrow().phase == Phase::Loaded => StatusCode::OK,
                READY_PATH => StatusCode::SERVICE_UNAVAILABLE,
                _ => StatusCode::NOT_FOUND,
            };
            ready(Ok::<_, Infallible>(response))
        });
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        async { timeout(Duration::from_secs(10), connection).await?.map_err(io::Error::other) }
    })
    .await;
}
