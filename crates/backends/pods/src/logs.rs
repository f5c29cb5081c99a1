//! A function's log: read from its pods, and kept for a while after they are stopped.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::{
    AsyncBufReadExt, AsyncReadExt, FutureExt, StreamExt,
    stream::{self, BoxStream, SelectAll},
};
use jiff::Timestamp;
use meitner_backend::{LogLine, LogQuery, Problem};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval, timeout},
};

use crate::{
    api::{API_TIMEOUT, POD},
    manifests::WORKLOAD,
    observed::{Meta, Pod},
    tenant::{TenantState, View},
};

const MAX_LINE_BYTES: u64 = 16 << 10;
const MAX_TAIL: usize = 10_000;
const MAX_TAIL_BYTES: usize = 8 << 20;
const MAX_FOLLOWED: usize = 100;
/// The kubelet looks at its containers once a second.
pub(crate) const REPORT_DELAY: Duration = Duration::from_secs(5);
const RETENTION: Duration = Duration::from_secs(30 * 60);
const KEPT_LINES_PER_POD: usize = 500;
const KEPT_BYTES_PER_POD: usize = 64 << 10;
const KEPT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct LogCache {
    /// Functions by pod, known before the pod's labels say so.
    claimed: Mutex<BTreeMap<String, String>>,
    kept: Mutex<VecDeque<Kept>>,
}

struct Kept {
    function: String,
    since: Instant,
    lines: Tail,
}

impl LogCache {
    pub fn note_claim(&self, pod: &str, function: &str) {
        self.claimed.lock().insert(pod.to_owned(), function.to_owned());
    }

    pub fn forget_claim(&self, pod: &str) {
        self.claimed.lock().remove(pod);
    }

    pub fn note(&self, function: &str, text: &str) {
        let mut line = Tail::default();
        line.push(LogLine::note(text), KEPT_BYTES_PER_POD);
        self.add(function, line);
    }

    fn serves(&self, pod: &Pod, function: &str) -> bool {
        pod.metadata.label("functionName") == function
            || self.claimed.lock().get(pod.metadata.name()).is_some_and(|claimed| claimed == function)
    }

    fn add(&self, function: &str, lines: Tail) {
        let mut kept = self.kept.lock();
        kept.push_back(Kept { function: function.to_owned(), since: Instant::now(), lines });
        while kept.iter().map(|pod| pod.lines.bytes).sum::<usize>() > KEPT_BYTES {
            kept.pop_front();
        }
    }

    fn kept(&self, function: &str, wanted: impl Fn(&LogLine) -> bool) -> Vec<LogLine> {
        let mut kept = self.kept.lock();
        kept.retain(|pod| pod.since.elapsed() < RETENTION);
        let lines = kept.iter().filter(|pod| pod.function == function).flat_map(|pod| &pod.lines.lines);
        lines.filter(|line| wanted(line)).cloned().collect()
    }
}

/// The latest lines, up to a size.
#[derive(Default)]
struct Tail {
    lines: VecDeque<LogLine>,
    bytes: usize,
}

impl Tail {
    fn push(&mut self, line: LogLine, max_bytes: usize) {
        let weight = |line: &LogLine| size_of::<LogLine>() + line.instance.len() + line.text.len();
        self.bytes += weight(&line);
        self.lines.push_back(line);
        while self.bytes > max_bytes
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= weight(&oldest);
        }
    }
}

/// Saves the end of a pod's log, before the pod is deleted.
pub(crate) async fn keep(tenant: &TenantState, function: &str, pod: &Pod) {
    let limit = Duration::from_secs(2) + if pod.may_run_unreported() { REPORT_DELAY } else { Duration::ZERO };
    let tail = timeout(limit, read_tail(tenant, pod, KEPT_LINES_PER_POD, KEPT_BYTES_PER_POD)).await;
    if let Ok(Ok(tail)) = tail
        && !tail.lines.is_empty()
    {
        tenant.logs.add(function, tail);
    }
}

pub(crate) fn stream(tenant: Arc<TenantState>, query: LogQuery) -> BoxStream<'static, LogLine> {
    let (sender, mut lines) = mpsc::channel(64);
    let ended = tenant.scope.child_token();
    let produce = ended.run_until_cancelled_owned(async move {
        let mut seen = BTreeMap::new();
        for line in backlog(&tenant, &query, &mut seen).await {
            sender.send(line).await.ok()?;
        }
        if query.follow { follow(&tenant, &query.function, seen, &sender).await } else { None }
    });
    // The stream drives the reading, so dropping it closes every connection.
    let producing = produce.into_stream().filter_map(|_| async { None });
    stream::select(stream::poll_fn(move |context| lines.poll_recv(context)), producing).boxed()
}

/// The time of the last line that was dealt with, by pod.
type Seen = BTreeMap<String, Timestamp>;

async fn backlog(tenant: &TenantState, query: &LogQuery, seen: &mut Seen) -> Vec<LogLine> {
    let mut pods = match tenant.api.list::<Pod>(POD, ("labelSelector", WORKLOAD)).await {
        Ok(pods) => pods,
        Err(error) => return vec![notice(Problem::from(error).message)],
    };
    pods.retain(|pod| tenant.logs.serves(pod, &query.function));
    let (count, share) = (query.tail.min(MAX_TAIL), MAX_TAIL_BYTES / pods.len().max(1));
    // At least one line, to know where following starts.
    let read =
        |pod: Pod| async move { timeout(API_TIMEOUT, read_tail(tenant, &pod, count.max(1), share)).await };
    let mut tails = stream::iter(pods).map(read).buffer_unordered(8);
    let (mut lines, mut failure) = (Vec::new(), None);
    while let Some(tail) = tails.next().await {
        match tail {
            Ok(Ok(tail)) => lines.extend(tail.lines),
            // The pod has not started yet, or has just gone.
            Ok(Err(kube::Error::Api(status))) if matches!(status.code, 400 | 404) => {}
            Ok(Err(error)) => failure = Some(error.to_string()),
            Err(elapsed) => failure = Some(elapsed.to_string()),
        }
    }
    seen.extend(lines.iter().map(|line| (line.instance.clone(), line.time)));
    let kept = tenant.logs.kept(&query.function, |line| !seen.contains_key(&line.instance));
    seen.extend(kept.iter().map(|line| (line.instance.clone(), line.time)));
    lines.extend(kept);
    lines.sort_by_key(|line| line.time);
    lines.drain(..lines.len().saturating_sub(count));
    lines.extend(failure.map(|why| notice(format!("Cannot read the log of a pod: {why}"))));
    lines
}

enum Followed {
    Line(LogLine),
    Ended(String),
}

/// Ends only when the reader has gone.
async fn follow(
    tenant: &TenantState,
    function: &str,
    mut seen: Seen,
    sender: &mpsc::Sender<LogLine>,
) -> Option<()> {
    let pods = tenant.pods();
    let mut streams = SelectAll::new();
    // For each pod that is being read, the time up to which its lines are repeats.
    let mut open: BTreeMap<String, Option<Timestamp>> = BTreeMap::new();
    let mut ticks = interval(Duration::from_millis(500));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let lines = tokio::select! {
            Some(followed) = streams.next() => match followed {
                Followed::Line(line) if open.get(&line.instance).copied().flatten() >= Some(line.time) => continue,
                Followed::Line(line) => vec![line],
                Followed::Ended(pod) => {
                    open.remove(&pod);
                    continue;
                }
            },
            _ = ticks.tick() => {
                let snapshot = Arc::clone(&pods.view().borrow().objects);
                for pod in snapshot.iter().filter(|pod| pod.is_main_running() && tenant.logs.serves(pod, function)) {
                    let name = pod.metadata.name();
                    if !open.contains_key(name) && open.len() < MAX_FOLLOWED {
                        open.insert(name.to_owned(), seen.get(name).copied());
                        streams.push(follow_pod(tenant, Arc::clone(pod), seen.get(name).copied()));
                    }
                }
                let is_kept = |pod: &str| {
                    tenant.logs.kept.lock().iter().any(|it| it.lines.lines.front().is_some_and(|it| it.instance == pod))
                };
                if pods.view().borrow().listed {
                    seen.retain(|pod, _| snapshot.get(pod).is_some() || is_kept(pod));
                }
                // Pods that came and went between two ticks.
                tenant.logs.kept(function, |line| {
                    !open.contains_key(&line.instance) && seen.get(&line.instance) < Some(&line.time)
                })
            }
        };
        for line in lines {
            seen.insert(line.instance.clone(), line.time);
            sender.send(line).await.ok()?;
        }
    }
}

fn follow_pod(tenant: &TenantState, pod: Arc<Pod>, since: Option<Timestamp>) -> BoxStream<'_, Followed> {
    let ended = Followed::Ended(pod.metadata.name().to_owned());
    let opening = async move {
        let since = since.unwrap_or_default().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let opened =
            timeout(API_TIMEOUT, open(tenant, &pod, &[("follow", "true"), ("sinceTime", &since)])).await;
        stream::iter(opened.ok().and_then(Result::ok)).flatten()
    };
    opening.flatten_stream().map(Followed::Line).chain(stream::iter([ended])).boxed()
}

async fn read_tail(tenant: &TenantState, pod: &Pod, count: usize, max_bytes: usize) -> kube::Result<Tail> {
    if pod.may_run_unreported() {
        // The kubelet gives no log of a container that it has not yet reported.
        let (pods, name) = (tenant.pods(), pod.metadata.name());
        let is_reported = |view: &View<Pod>| {
            view.listed && view.objects.get(name).is_none_or(|pod| !pod.may_run_unreported())
        };
        let _ = timeout(REPORT_DELAY, pods.view().wait_for(is_reported).map(drop)).await;
    }
    let mut lines = open(tenant, pod, &[("tailLines", &count.to_string())]).await?;
    let mut tail = Tail::default();
    while let Some(line) = lines.next().await {
        tail.push(line, max_bytes);
    }
    Ok(tail)
}

async fn open(
    tenant: &TenantState,
    pod: &Pod,
    options: &[(&str, &str)],
) -> kube::Result<BoxStream<'static, LogLine>> {
    let name = pod.metadata.name();
    let query = [&[("container", pod.main_container()), ("timestamps", "true")], options].concat();
    let request = http::Request::get(tenant.api.url(POD, &format!("{name}/log"), &query)).body(Vec::new());
    let body = tenant.api.client.kube().request_stream(request.map_err(kube::Error::HttpError)?).await?;
    Ok(parse(Box::pin(body), name.to_owned()))
}

/// Splits what the log API sends. The parts of an overlong line share its time.
fn parse(
    body: impl futures::AsyncBufRead + Unpin + Send + 'static,
    pod: String,
) -> BoxStream<'static, LogLine> {
    let next = |(mut body, pod, continued): (_, String, Option<Timestamp>)| async move {
        let mut bytes = Vec::new();
        AsyncReadExt::take(&mut body, MAX_LINE_BYTES)
            .read_until(b'\n', &mut bytes)
            .await
            .ok()
            .filter(|n| *n > 0)?;
        let whole = String::from_utf8_lossy(&bytes);
        let stamped = whole.split_once(' ').and_then(|(time, text)| Some((time.parse().ok()?, text)));
        let (time, text) =
            continued.map(|time| (time, &*whole)).or(stamped).unwrap_or((Timestamp::now(), &whole));
        let line =
            LogLine { time, instance: pod.clone(), text: text.trim_end_matches(['\r', '\n']).to_owned() };
        Some((line, (body, pod, (!bytes.ends_with(b"\n")).then_some(time))))
    };
    stream::unfold((body, pod, None), next).boxed()
}

fn notice(text: String) -> LogLine {
    LogLine { time: Timestamp::now(), instance: "meitner".into(), text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_overlong_line_is_split_and_loses_nothing() {
        let long = "x".repeat(20_000);
        let body = format!("2026-01-02T03:04:05.5Z {long}\n2026-01-02T03:04:06Z two words\r\n");
        let lines: Vec<_> = parse(futures::io::Cursor::new(body), "p".into()).collect().await;
        assert_eq!(format!("{}{}", lines[0].text, lines[1].text), long);
        assert_eq!(lines[1].time, "2026-01-02T03:04:05.5Z".parse().unwrap());
        assert_eq!((lines.len(), lines[2].text.as_str()), (3, "two words"));
    }

    #[tokio::test(start_paused = true)]
    async fn kept_logs_are_bounded_in_size_and_time() {
        let cache = LogCache::default();
        for pod in 0..40 {
            let mut tail = Tail::default();
            for _ in 0..200 {
                tail.push(
                    LogLine { instance: pod.to_string(), ..notice("x".repeat(1000)) },
                    KEPT_BYTES_PER_POD,
                );
            }
            cache.add("f", tail);
        }
        let kept = cache.kept("f", |_| true);
        assert!(kept.len() * 1000 <= KEPT_BYTES);
        assert_eq!(kept.last().unwrap().instance, "39");
        assert_eq!(cache.kept("other", |_| true), []);
        tokio::time::advance(RETENTION).await;
        assert_eq!(cache.kept("f", |_| true), []);
    }
}
