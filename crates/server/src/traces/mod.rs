//! Sending requests' timings to an OpenTelemetry collector.

mod otlp;
mod settings;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use meitner_router::{RequestSpan, SpanSink, TraceContext};
use prost::Message;
use reqwest::header::CONTENT_TYPE;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::settings::{Protocol, Sampler, Settings};

const QUEUE: usize = 4096;
const BATCH: usize = 512;
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Of sampled requests.
#[derive(Default)]
pub struct Counts {
    pub exported: AtomicU64,
    pub dropped: AtomicU64,
}

pub struct Traces {
    pub counts: Arc<Counts>,
    sampler: Sampler,
    queue: mpsc::Sender<RequestSpan>,
    closing: CancellationToken,
    _exporter: AbortOnDropHandle<()>,
}

impl Traces {
    /// `None` unless the `OTEL_*` variables ask for traces.
    pub fn from_environment() -> Option<Arc<Self>> {
        let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
        let (settings, warnings) =
            Settings::read(std::env::vars_os().map(|(name, value)| (text(name), text(value))));
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Self::start(settings?)
            .inspect_err(|error| tracing::warn!("traces are off: {error:#}"))
            .ok()
            .map(Arc::new)
    }

    fn start(settings: Settings) -> Result<Self> {
        let (queue, requests) = mpsc::channel(QUEUE);
        let (counts, closing) = <(Arc<Counts>, CancellationToken)>::default();
        let sampler = settings.sampler;
        let exporter = Exporter { client: client(&settings)?, settings, counts: counts.clone() };
        let exporter = tokio::spawn(exporter.run(requests, closing.clone()));
        Ok(Self { counts, sampler, queue, closing, _exporter: AbortOnDropHandle::new(exporter) })
    }

    /// Sends what is queued, and ends the export.
    pub async fn flush(&self) {
        self.closing.cancel();
        // The exporter drops its end of the queue when it has sent all.
        if timeout(FLUSH_TIMEOUT, self.queue.closed()).await.is_err() {
            tracing::warn!("the collector did not take the last traces in time");
        }
    }
}

impl SpanSink for Traces {
    fn sample(&self, parent: Option<&TraceContext>) -> bool {
        self.sampler.samples(parent)
    }

    fn record(&self, span: RequestSpan) {
        if self.queue.try_send(span).is_err() {
            self.counts.dropped.fetch_add(1, Relaxed);
        }
    }
}

fn client(settings: &Settings) -> Result<reqwest::Client> {
    let mut builder = reqwest::Client::builder()
        .timeout(settings.timeout)
        // The headers are for this collector alone.
        .redirect(reqwest::redirect::Policy::none())
        .default_headers(settings.headers.clone());
    if settings.endpoint.scheme() == "http" {
        // Works without the system's certificates, too.
        builder = builder.tls_certs_only([]);
    }
    if matches!(settings.endpoint.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
        builder = builder.no_proxy();
    }
    builder.build().context("cannot make a client for the trace collector")
}

struct Exporter {
    settings: Settings,
    client: reqwest::Client,
    counts: Arc<Counts>,
}

impl Exporter {
    async fn run(self, mut requests: mpsc::Receiver<RequestSpan>, closing: CancellationToken) {
        let mut is_failing = false;
        loop {
            let batch = next_batch(&mut requests, self.settings.delay, &closing).await;
            if batch.is_empty() {
                return;
            }
            let result = self.export(&batch).await;
            let count = if result.is_ok() { &self.counts.exported } else { &self.counts.dropped };
            match (std::mem::replace(&mut is_failing, result.is_err()), result) {
                (false, Err(error)) => {
                    let error = format!("{error:#}");
                    tracing::warn!(error, "cannot export traces; they are dropped until the collector works");
                }
                (true, Ok(())) => tracing::info!("traces are exported again"),
                _ => {}
            }
            count.fetch_add(batch.len() as u64, Relaxed);
        }
    }

    async fn export(&self, batch: &[RequestSpan]) -> Result<()> {
        let message = otlp::export(&self.settings.resource, batch);
        let (kind, body) = match self.settings.protocol {
            Protocol::Protobuf => ("application/x-protobuf", Bytes::from(message.encode_to_vec())),
            Protocol::Json => ("application/json", serde_json::to_vec(&message)?.into()),
        };
        drop(message);
        let mut delays = RETRY_DELAYS.into_iter();
        loop {
            let request = self.client.post(self.settings.endpoint.clone()).header(CONTENT_TYPE, kind);
            let (error, is_retryable) = match request.body(body.clone()).send().await {
                Ok(response) if response.status().is_success() => return Ok(()),
                Ok(response) => (
                    anyhow::anyhow!("the collector answered {}", response.status()),
                    matches!(response.status().as_u16(), 429 | 502..=504),
                ),
                // The URL may hold credentials.
                Err(error) => (error.without_url().into(), true),
            };
            sleep(delays.next().filter(|_| is_retryable).ok_or(error)?).await;
        }
    }
}

/// Empty once it is closing and nothing is left.
async fn next_batch(
    requests: &mut mpsc::Receiver<RequestSpan>,
    delay: Duration,
    closing: &CancellationToken,
) -> Vec<RequestSpan> {
    let (mut batch, mut due) = (Vec::new(), None);
    while batch.len() < BATCH {
        let room = BATCH - batch.len();
        tokio::select! {
            biased;
            count = requests.recv_many(&mut batch, room) => if count == 0 { break },
            () = closing.cancelled() => break,
            () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => break,
        }
        due = due.or_else(|| Some(Instant::now() + delay));
    }
    batch
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request() -> RequestSpan {
        RequestSpan {
            context: TraceContext::child_of(None),
            parent_span_id: None,
            tenant: "shop".into(),
            function: "hello".into(),
            path: "/hello".into(),
            method: reqwest::Method::GET,
            status: reqwest::StatusCode::OK,
            failure: None,
            start: std::time::SystemTime::now(),
            queue: Duration::ZERO,
            cold_start: Duration::ZERO,
            function_time: Duration::from_millis(1),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_collector_costs_a_bounded_queue_and_a_bounded_wait() {
        #[allow(deprecated, reason = "the provider that the product uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let line = format!("EXPORTER_OTLP_ENDPOINT=http://{}", silent.local_addr().unwrap());
        let traces = Traces::start(settings::tests::read(&line).0.unwrap()).unwrap();
        (0..QUEUE + 7).for_each(|_| traces.record(request()));
        assert_eq!(traces.counts.dropped.load(Relaxed), 7);
        let began = Instant::now();
        traces.flush().await;
        assert_eq!((began.elapsed(), traces.counts.exported.load(Relaxed)), (FLUSH_TIMEOUT, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_goes_when_it_is_full_or_due() {
        let ((queue, mut requests), began) = (mpsc::channel(QUEUE), Instant::now());
        let (delay, closing) = (Duration::from_secs(1), CancellationToken::new());
        (0..BATCH + 1).for_each(|_| queue.try_send(request()).unwrap());
        for expected in [(BATCH, Duration::ZERO), (1, delay)] {
            assert_eq!((next_batch(&mut requests, delay, &closing).await.len(), began.elapsed()), expected);
        }
    }
}
