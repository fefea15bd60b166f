//! A point in time, as people type it.

use jiff::{Span, SpanRelativeTo, Timestamp, civil::DateTime, tz::TimeZone};

/// A duration counts from now, forwards or backwards. A time with no offset is this machine's.
fn moment(text: &str, sign: i32) -> Result<Timestamp, String> {
    let text = text.trim();
    let from_now = || {
        let duration = text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        Timestamp::now().checked_add(duration.checked_mul(sign)?).ok().filter(|_| !duration.is_negative())
    };
    let local = || Some(text.parse::<DateTime>().ok()?.to_zoned(TimeZone::system()).ok()?.timestamp());
    let unclear = || {
        "give a duration such as 4h or 7d, or a time such as 2026-03-01, \"2026-03-01 18:00\" or 2026-03-01T18:00Z"
            .into()
    };
    text.parse().ok().or_else(local).or_else(from_now).ok_or_else(unclear)
}

pub fn since(text: &str) -> Result<Timestamp, String> {
    moment(text, -1)
}

pub fn until(text: &str) -> Result<Timestamp, String> {
    moment(text, 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_and_times_are_understood() {
        let hours = |at: Timestamp| (at.duration_since(Timestamp::now()).as_secs_f64() / 3600.0).round();
        assert_eq!(
            [since("7d"), until("1h 30m 30m"), until("2h")].map(|at| at.ok().map(hours)),
            [Some(-168.0), None, Some(2.0)]
        );
        assert_eq!(since("2026-03-01T18:00+01:00").unwrap().to_string(), "2026-03-01T17:00:00Z");
        assert!(since("2026-03-01").is_ok() && since("2026-03-01 18:00").is_ok());
        assert!(["", "2", "-2h", "tomorrow"].iter().all(|text| since(text).is_err()));
    }
}
