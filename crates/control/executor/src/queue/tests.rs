use futures::FutureExt;
use tokio::time::advance;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn queue(names: &[&str]) -> Arc<FunctionQueue> {
    let queue = Arc::new(Queues::new(Arc::new(Settings { queue_length: 2, ..Settings::default() }))).get("f");
    queue.current().slots().set_gate(Gate::Open);
    for name in names {
        queue.current().add_instance((*name).into(), Address::Unix(name.into()), Instant::now());
    }
    queue
}

fn name(lease: &Lease) -> String {
    let Address::Unix(path) = lease.endpoint().address() else { panic!("not a Unix socket") };
    path.display().to_string()
}

fn queued(queue: &FunctionQueue) -> BoxFuture<'_, Result<Lease, Refusal>> {
    let mut waiter = queue.lease();
    assert!((&mut waiter).now_or_never().is_none());
    waiter
}

async fn call(queue: &FunctionQueue, lasts: Duration, outcome: Outcome) -> String {
    let mut lease = queue.try_lease().unwrap();
    advance(lasts).await;
    lease.set_outcome(outcome);
    name(&lease)
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_first_in_first_out_and_bounded() {
    let queue = queue(&["a"]);
    let held = queue.try_lease().unwrap();
    let (first, mut second) = (queued(&queue), queued(&queue));
    assert!(matches!(queue.lease().await, Err(Refusal::Busy { .. })));
    drop(held);
    assert!(queue.try_lease().is_none() && (&mut second).now_or_never().is_none());
    drop(first.await.unwrap());
    assert!(second.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_leaves_passes_its_grant_on() {
    let queue = queue(&["a"]);
    let held = queue.try_lease().unwrap();
    let (first, second) = (queued(&queue), queued(&queue));
    drop(held);
    drop(first);
    drop(second.now_or_never().unwrap().unwrap());
    let current = queue.current();
    let slots = current.slots();
    assert_eq!((slots.in_flight(), slots.waiting()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn every_wait_ends() {
    let (unstarted, occupied, absent) = (queue(&[]), queue(&["a"]), queue(&[]));
    assert!(matches!(unstarted.lease().await, Err(Refusal::Failed { .. })));
    let _held = occupied.try_lease().unwrap();
    assert!(matches!(occupied.lease().await, Err(Refusal::Busy { .. })));
    absent.current().slots().set_gate(Gate::Absent);
    assert_eq!(absent.lease().await.err(), Some(Refusal::Gone));
}

#[tokio::test(start_paused = true)]
async fn a_hang_up_on_a_usual_call_pauses_the_instance_for_as_long_as_one() {
    let queue = queue(&["a"]);
    call(&queue, SECOND / 100, Outcome::Fine).await;
    call(&queue, SECOND / 200, Outcome::Abandoned).await;
    assert!(queue.try_lease().is_none());
    advance(SECOND / 50).await;
    queue.current().slots().end_pauses(Instant::now());
    assert!(queue.try_lease().is_some());
}

#[tokio::test(start_paused = true)]
async fn hang_ups_on_overdue_calls_make_only_a_few_instances_suspect() {
    let queue = queue(&["a", "b", "c"]);
    for expected in ["a", "b", "c"] {
        assert_eq!(call(&queue, SECOND, Outcome::Abandoned).await, expected);
    }
    advance(SECOND).await;
    queue.current().slots().end_pauses(Instant::now());
    assert_eq!(queue.current().slots().serving(), 1);
    assert_eq!(name(&queue.try_lease().unwrap()), "c");
}

#[tokio::test(start_paused = true)]
async fn the_reaper_spares_the_retained_and_then_sleeps() {
    let queue = queue(&["a", "b", "c"]);
    let began = Instant::now();
    assert_eq!(queue.current().slots().reap(SECOND * 120, 1, began), Some(began + SECOND * 120));
    assert_eq!(queue.current().slots().reap(SECOND * 120, 1, began + SECOND * 120), None);
    assert_eq!(queue.current().slots().remove_drained(SECOND, began).0.len(), 2);
    assert_eq!(name(&queue.try_lease().unwrap()), "a");
}

#[tokio::test(start_paused = true)]
async fn a_busy_instance_drains_until_its_deadline() {
    let (queue, now) = (queue(&["a"]), Instant::now());
    let _held = queue.try_lease().unwrap();
    queue.current().slots().retire_all(now);
    assert_eq!(queue.current().slots().remove_drained(SECOND, now).1, Some(now + SECOND));
    assert_eq!(queue.current().slots().remove_drained(SECOND, now + SECOND).0.len(), 1);
}

#[test]
fn a_name_that_nobody_holds_is_forgotten() {
    let queues = Arc::new(Queues::new(Arc::default()));
    let queue = queues.get("f");
    assert!(Arc::ptr_eq(&queue, &queues.get("f")));
    drop(queue);
    assert!(queues.directory.lock().queues.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_suspect_instance_is_replaced_at_the_timeout() {
    let queue = queue(&["a"]);
    call(&queue, SECOND, Outcome::Abandoned).await;
    advance(SECOND * 59).await;
    queue.current().slots().end_pauses(Instant::now());
    assert_eq!(queue.current().slots().remove_drained(SECOND, Instant::now()).0.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_caller_left_gives_way_at_the_limit() {
    let queue = queue(&["a"]);
    let mut lease = queue.try_lease().unwrap();
    assert!(!queue.current().slots().replace_a_stuck_one(Instant::now() + SECOND));
    lease.note(Event::CallerLeft);
    assert!(queue.current().slots().replace_a_stuck_one(Instant::now() + SECOND));
    assert_eq!(queue.current().slots().remove_drained(SECOND * 60, Instant::now()).0.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn websockets_gather_on_one_instance_and_hold_up_no_call() {
    let queue = queue(&["a", "b"]);
    let mut first = queue.lease_for_socket().await.unwrap();
    let mut second = queue.lease_for_socket();
    assert!((&mut second).now_or_never().is_none());
    assert_eq!(name(&queue.try_lease().unwrap()), "b");
    first.note(Event::Upgraded);
    let mut second = second.await.unwrap();
    second.note(Event::Upgraded);
    assert_eq!([name(&first), name(&second), name(&queue.try_lease().unwrap())], ["a"; 3]);
    queue.current().slots().reap(SECOND, 0, Instant::now() + SECOND * 600);
    assert_eq!(queue.current().slots().serving(), 1);
    drop((first, second));
    assert_eq!(queue.current().slots().in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_long_call_holds_up_no_handshake() {
    let queue = queue(&["a"]);
    let _stream = queue.try_lease().unwrap();
    let mut first = queue.lease_for_socket();
    assert!((&mut first).now_or_never().is_none());
    assert_eq!(queue.current().slots().demand(Instant::now()).waiting, 1);
    queue.current().add_instance("b".into(), Address::Unix("b".into()), Instant::now());
    let mut first = first.await.unwrap();
    first.note(Event::Upgraded);
    let (stream, _waiting) = (queue.try_lease().unwrap(), queued(&queue));
    let second = queue.lease_for_socket().now_or_never().unwrap().unwrap();
    assert_eq!([name(&first), name(&stream), name(&second)], ["b"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_caller_left_gets_twice_its_usual_time() {
    let queue = queue(&["a"]);
    call(&queue, SECOND * 3, Outcome::Fine).await;
    let mut lease = queue.try_lease().unwrap();
    lease.note(Event::CallerLeft);
    assert!(!queue.current().slots().replace_a_stuck_one(Instant::now() + SECOND * 5));
    assert!(queue.current().slots().replace_a_stuck_one(Instant::now() + SECOND * 6));
}
