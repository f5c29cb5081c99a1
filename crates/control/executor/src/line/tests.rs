use futures::FutureExt;
use meitner_dispatch::Address;
use tokio::time::advance;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn line(names: &[&str]) -> Arc<Line> {
    let line = Arc::new(Lines::new(Arc::new(Settings { queue_length: 2, ..Settings::default() }))).get("f");
    line.seats().set_gate(Gate::Open);
    for name in names {
        line.add_seat((*name).into(), Arc::new(Endpoint::new(Address::Unix(name.into()))));
    }
    line
}

fn name(lease: &Lease) -> String {
    lease.endpoint().address().to_string()
}

fn queued(line: &Line) -> BoxFuture<'_, Result<Lease, Refusal>> {
    let mut waiter = line.lease();
    assert!((&mut waiter).now_or_never().is_none());
    waiter
}

async fn call(line: &Line, lasts: Duration, outcome: Outcome) -> String {
    let mut lease = line.try_lease().unwrap();
    advance(lasts).await;
    lease.set_outcome(outcome);
    name(&lease)
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_first_in_first_out_and_bounded() {
    let line = line(&["a"]);
    let held = line.try_lease().unwrap();
    let (first, mut second) = (queued(&line), queued(&line));
    assert!(matches!(line.lease().await, Err(Refusal::Busy { .. })));
    drop(held);
    assert!(line.try_lease().is_none() && (&mut second).now_or_never().is_none());
    drop(first.await.unwrap());
    assert!(second.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_leaves_passes_its_grant_on() {
    let line = line(&["a"]);
    let held = line.try_lease().unwrap();
    let (first, second) = (queued(&line), queued(&line));
    drop(held);
    drop(first);
    drop(second.now_or_never().unwrap().unwrap());
    let seats = line.seats();
    assert_eq!((seats.in_flight(), seats.waiting()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn every_wait_ends() {
    let (unstarted, occupied, absent) = (line(&[]), line(&["a"]), line(&[]));
    assert!(matches!(unstarted.lease().await, Err(Refusal::Failed { .. })));
    let _held = occupied.try_lease().unwrap();
    assert!(matches!(occupied.lease().await, Err(Refusal::Busy { .. })));
    absent.seats().set_gate(Gate::Absent);
    assert_eq!(absent.lease().await.err(), Some(Refusal::Gone));
}

#[tokio::test(start_paused = true)]
async fn a_hang_up_on_a_usual_call_pauses_the_instance_for_as_long_as_one() {
    let line = line(&["a"]);
    call(&line, SECOND / 100, Outcome::Fine).await;
    call(&line, SECOND / 200, Outcome::Abandoned).await;
    assert!(line.try_lease().is_none());
    advance(SECOND / 50).await;
    line.seats().end_pauses(Instant::now());
    assert!(line.try_lease().is_some());
}

#[tokio::test(start_paused = true)]
async fn hang_ups_on_overdue_calls_set_aside_only_a_few_instances() {
    let line = line(&["a", "b", "c"]);
    for expected in ["a", "b", "c"] {
        assert_eq!(call(&line, SECOND, Outcome::Abandoned).await, expected);
    }
    advance(SECOND).await;
    line.seats().end_pauses(Instant::now());
    assert_eq!(line.seats().serving(), 1);
    assert_eq!(name(&line.try_lease().unwrap()), "c");
}

#[tokio::test(start_paused = true)]
async fn the_reaper_spares_the_retained_and_then_sleeps() {
    let line = line(&["a", "b", "c"]);
    let began = Instant::now();
    assert_eq!(line.seats().reap(SECOND * 120, 1, began), Some(began + SECOND * 120));
    assert_eq!(line.seats().reap(SECOND * 120, 1, began + SECOND * 120), None);
    assert_eq!(line.seats().remove_drained(SECOND, began).0.len(), 2);
    assert_eq!(name(&line.try_lease().unwrap()), "a");
}

#[tokio::test(start_paused = true)]
async fn a_busy_instance_drains_until_its_deadline() {
    let (line, now) = (line(&["a"]), Instant::now());
    let _held = line.try_lease().unwrap();
    line.seats().retire_all(now);
    assert_eq!(line.seats().remove_drained(SECOND, now).1, Some(now + SECOND));
    assert_eq!(line.seats().remove_drained(SECOND, now + SECOND).0.len(), 1);
}

#[test]
fn a_name_that_nobody_holds_is_forgotten() {
    let lines = Arc::new(Lines::new(Arc::default()));
    let line = lines.get("f");
    assert!(Arc::ptr_eq(&line, &lines.get("f")));
    drop(line);
    assert!(lines.directory.lock().lines.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_was_set_aside_is_replaced_at_the_timeout() {
    let line = line(&["a"]);
    call(&line, SECOND, Outcome::Abandoned).await;
    advance(SECOND * 59).await;
    line.seats().end_pauses(Instant::now());
    assert_eq!(line.seats().remove_drained(SECOND, Instant::now()).0.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_caller_left_gives_way_at_the_limit() {
    let line = line(&["a"]);
    let mut lease = line.try_lease().unwrap();
    assert!(!line.seats().give_up_on_one(Instant::now() + SECOND));
    lease.note(Event::CallerLeft);
    assert!(line.seats().give_up_on_one(Instant::now() + SECOND));
    assert_eq!(line.seats().remove_drained(SECOND * 60, Instant::now()).0.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn websockets_gather_on_one_instance_and_hold_up_no_call() {
    let line = line(&["a", "b"]);
    let mut first = line.lease_for_socket().await.unwrap();
    let mut second = line.lease_for_socket();
    assert!((&mut second).now_or_never().is_none());
    assert_eq!(name(&line.try_lease().unwrap()), "b");
    first.note(Event::Upgraded);
    let mut second = second.await.unwrap();
    second.note(Event::Upgraded);
    assert_eq!([name(&first), name(&second), name(&line.try_lease().unwrap())], ["a"; 3]);
    line.seats().reap(SECOND, 0, Instant::now() + SECOND * 600);
    assert_eq!(line.seats().serving(), 1);
    drop((first, second));
    assert_eq!(line.seats().in_flight(), 0);
}
