#![allow(clippy::unwrap_used)]

use jiff::Timestamp;
use meitner_triggers::cron::Schedule;

fn firings(text: &str, start: &str) -> String {
    let Ok(schedule) = Schedule::parse(text) else { return "invalid".to_owned() };
    let times = std::iter::successors(Some(start.parse().unwrap()), |time| schedule.next_after(*time));
    let times: Vec<String> = times.skip(1).take(3).map(|time| time.to_string()).collect();
    if times.is_empty() { "never".to_owned() } else { times.join(" ") }
}

#[test]
fn agrees_with_robfig() {
    let vectors: Vec<Vec<&str>> =
        include_str!("robfig.txt").lines().skip(1).map(|line| line.split('|').collect()).collect();
    assert!(vectors.len() > 200);
    let answers = vectors.iter().map(|vector| (vector, firings(vector[0], vector[1])));
    let different: Vec<_> = answers.filter(|(vector, ours)| vector[2] != ours).collect();
    assert!(different.is_empty(), "{different:#?}");
}

/// Each case is a schedule, a start, and the hours and minutes in UTC of the next firings.
fn assert_times(zone: &str, day: &str, cases: &[(&str, &str, &str)]) {
    for (text, start, expected) in cases {
        let all = firings(&format!("TZ={zone} {text}"), &format!("{day}T{start}Z"));
        let times: Vec<&str> = all.split(' ').map(|time| &time[8..16]).collect();
        assert_eq!(times.join(" "), *expected, "{text} in {zone} from {day} {start}");
    }
}

#[test]
fn a_skipped_time_of_day_fires_when_the_clock_jumps() {
    // At 01:00 UTC, 02:00 becomes 03:00.
    let cases = [
        ("30 2 * * *", "00:00:00", "31T01:00 01T00:30 02T00:30"),
        ("30 2 * * *", "00:59:59", "31T01:00 01T00:30 02T00:30"),
        ("30 2 * * *", "01:00:00", "01T00:30 02T00:30 03T00:30"),
        ("30 2 * * mon", "00:00:00", "01T00:30 08T00:30 15T00:30"),
        ("0 2,3 * * *", "00:00:00", "31T01:00 01T00:00 01T01:00"),
        ("0 */2 * * *", "00:00:00", "31T01:00 31T02:00 31T04:00"),
        ("*/20 2 * * *", "00:00:00", "31T01:00 01T00:00 01T00:20"),
        ("30 * * * *", "00:00:00", "31T00:30 31T01:30 31T02:30"),
        ("* * * * *", "00:58:00", "31T00:59 31T01:00 31T01:01"),
    ];
    // The later year is past the zone's listed changes, where its rule takes over.
    for day in ["2024-03-31", "2052-03-31"] {
        assert_times("Europe/Vienna", day, &cases);
    }
    assert_times("America/Sao_Paulo", "2018-11-04", &[("@daily", "01:45:00", "04T03:00 05T02:00 06T02:00")]);
    assert_times(
        "Australia/Lord_Howe",
        "2024-10-05",
        &[("15 2 * * *", "12:00:00", "05T15:30 06T15:15 07T15:15")],
    );
}

#[test]
fn a_repeated_time_of_day_fires_once_and_a_frequent_schedule_does_not_pause() {
    // At 01:00 UTC, 03:00 becomes 02:00.
    let cases = [
        ("30 2 * * *", "00:00:00", "27T00:30 28T01:30 29T01:30"),
        ("30 2 * * *", "01:10:00", "28T01:30 29T01:30 30T01:30"),
        ("0,30 2,3 * * *", "00:00:00", "27T00:30 27T02:00 27T02:30"),
        ("0 */2 * * *", "00:00:00", "27T03:00 27T05:00 27T07:00"),
        ("*/30 0-6 * * *", "00:00:00", "27T00:30 27T01:00 27T01:30"),
        ("30 0-23 * * *", "00:00:00", "27T00:30 27T01:30 27T02:30"),
        ("* * * * *", "00:58:00", "27T00:59 27T01:00 27T01:01"),
    ];
    for day in ["2024-10-27", "2052-10-27"] {
        assert_times("Europe/Vienna", day, &cases);
    }
    assert_times(
        "America/Sao_Paulo",
        "2018-02-18",
        &[("30 23 * * *", "00:45:00", "18T01:30 19T02:30 20T02:30")],
    );
}

#[test]
fn finds_a_leap_day_across_a_century() {
    assert!(firings("0 0 29 2 *", "2096-03-01T00:00:00Z").starts_with("2104-02-29T00:00:00Z"));
}

#[test]
fn errors_name_the_cause_and_the_cure() {
    for (text, problem) in [
        ("* * * * 7", "\"7\" is no weekday; use 0 to 6 or sun to sat"),
        ("* * *", "but found 3"),
        ("TZ=UTC", "but found 0"),
        (", * * * *", "the minute field names no value"),
        ("TZ=Vienna @daily", "use one like Europe/Vienna"),
        ("@every -5s", "remove the minus sign"),
    ] {
        let error = Schedule::parse(text).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn any_text_gives_an_error_or_a_later_time() {
    let pieces: Vec<&str> =
        "* * * * * ? 1 5 12 1-5 */7 2,3 / - é 99999999999999999999 mon @every 1h TZ=Pacific/Apia"
            .split(' ')
            .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut valid = 0;
    for _ in 0..10_000 {
        let words: Vec<&str> =
            (0..random.usize(1..8)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let Ok(schedule) = Schedule::parse(&words.join(" ")) else { continue };
        valid += 1;
        for time in [
            Timestamp::MIN,
            Timestamp::MAX,
            Timestamp::from_millisecond(random.i64(-1 << 41..1 << 41)).unwrap(),
        ] {
            assert!(schedule.next_after(time).is_none_or(|next| next > time), "{words:?} after {time}");
        }
    }
    assert!(valid > 100);
}
