//! How many instances a function should have, from how fast its queue drains.

use std::time::Duration;

/// A queue that drains within this time is not worth a new instance.
const DRAIN_TIME: Duration = Duration::from_millis(250);
/// Each such span of a call's duration allows twice as many instances in one step.
const SLOW: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub waiting: usize,
    pub in_flight: usize,
    /// Instances that take calls, busy or not.
    pub serving: usize,
    /// How long a call usually takes.
    pub usual: Duration,
    /// How long calls have waited with none finishing.
    pub stalled: Duration,
    /// How long the queue has not been empty, in total, since the latest new instance.
    pub backlog: Duration,
}

/// Counts those that serve and those that are starting. Never fewer than serve now.
pub fn instances_wanted(demand: &Demand, max_calls: usize) -> usize {
    let Demand { waiting, serving, .. } = *demand;
    if waiting == 0 || serving == 0 {
        return serving.max(waiting.min(1));
    }
    let max_calls = max_calls.max(1);
    let one_slot_each = serving + waiting.div_ceil(max_calls);
    let call = demand.usual.max(demand.stalled);
    let to_drain_in_time = if demand.stalled >= SLOW {
        one_slot_each
    } else {
        let work = call.as_secs_f64() * (waiting + demand.in_flight) as f64 / max_calls as f64;
        (work / DRAIN_TIME.as_secs_f64()).ceil() as usize
    };
    // A short queue that never goes away doubles everyone's latency too.
    let lasting = demand.backlog >= SLOW.saturating_mul(u32::try_from(serving).unwrap_or(u32::MAX));
    let doublings = (call.as_millis() / SLOW.as_millis()).clamp(1, 10);
    to_drain_in_time
        .max(serving + usize::from(lasting))
        .min(serving.saturating_mul(1 << doublings))
        .min(one_slot_each)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn busy(serving: usize, waiting: usize) -> Demand {
        Demand { serving, in_flight: serving, waiting, ..Demand::default() }
    }

    #[test]
    fn first_calls_start_one_instance() {
        assert_eq!(instances_wanted(&busy(0, 0), 1), 0);
        assert_eq!(instances_wanted(&busy(0, 100), 1), 1);
    }

    #[test]
    fn a_burst_of_quick_calls_starts_no_more() {
        assert_eq!(instances_wanted(&Demand { usual: ms(2), ..busy(1, 99) }, 1), 1);
    }

    #[test]
    fn one_slow_first_call_at_most_doubles() {
        assert_eq!(instances_wanted(&Demand { stalled: ms(150), ..busy(1, 99) }, 1), 2);
    }

    #[test]
    fn slow_max_calls_get_a_slot() {
        assert_eq!(instances_wanted(&Demand { usual: ms(1000), ..busy(1, 99) }, 1), 100);
        assert_eq!(instances_wanted(&Demand { stalled: ms(700), ..busy(1, 99) }, 1), 100);
        assert_eq!(instances_wanted(&Demand { stalled: ms(700), ..busy(1, 99) }, 10), 11);
    }

    #[test]
    fn one_call_behind_many_streams_gets_an_instance() {
        assert_eq!(instances_wanted(&Demand { stalled: ms(100), ..busy(40, 1) }, 1), 41);
    }

    #[test]
    fn a_lasting_short_queue_adds_one() {
        let short = Demand { usual: ms(5), ..busy(2, 1) };
        assert_eq!(instances_wanted(&Demand { backlog: ms(150), ..short }, 1), 2);
        assert_eq!(instances_wanted(&Demand { backlog: ms(200), ..short }, 1), 3);
    }
}
