#![allow(clippy::unwrap_used)]

use jiff::Timestamp;
use meitner_cron::Schedule;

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
