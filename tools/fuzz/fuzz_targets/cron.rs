//! Input: a schedule, and on a second line the bytes of a time.

#![no_main]

use jiff::Timestamp;
use meitner_triggers::cron::Schedule;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (text, time) = text.split_once('\n').unwrap_or((text, ""));
    let Ok(schedule) = Schedule::parse(text) else { return };
    let second =
        time.bytes().fold(1_900_000_000_i64, |sum, byte| sum.wrapping_mul(251).wrapping_add(byte.into()));
    let chosen = Timestamp::from_second(second % Timestamp::MAX.as_second()).expect("it is in range");
    for time in [chosen, Timestamp::MIN, Timestamp::MAX] {
        if let Some(next) = schedule.next_after(time) {
            assert!(next > time, "{next} is not after {time}");
            assert_eq!(next.subsec_nanosecond(), 0);
        }
    }
});
