//! Maintenance windows, by the wall clock of a named time zone.

use std::{fmt, str::FromStr, sync::LazyLock};

use jiff::{Timestamp, Zoned, civil::Date, tz::TimeZone};
use nodeagent_proto::{Problem, Result};
use regex::Regex;

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// `[DAYS] START-END ZONE`. One that runs past midnight belongs to the day that it opens on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    text: String,
    days: [bool; 7],
    /// In minutes after midnight.
    start: i16,
    end: i16,
    zone: TimeZone,
}

fn parse_days(text: &str) -> Option<[bool; 7]> {
    let day = |name: &str| DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(name));
    let (text, mut days) = (text.to_lowercase().replace(" - ", "-"), [false; 7]);
    for part in text.split([',', ' ']).filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (day(first)?, day(last)?);
        (0..=(last + 7 - first) % 7).for_each(|later| days[(first + later) % 7] = true);
    }
    Some(if days.contains(&true) { days } else { [true; 7] })
}

impl FromStr for Window {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        static FORM: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^([^0-9]*)([0-9]{1,2})(?::([0-5][0-9]))? ?- ?([0-9]{1,2})(?::([0-5][0-9]))?(?: (\S+))?$")
                .expect("a constant")
        });
        const EXAMPLE: &str = r#"as in "Mon-Fri 22:00-06:00 Europe/Berlin""#;
        let text = text.replace(['–', '—'], "-").split_whitespace().collect::<Vec<_>>().join(" ");
        let refuse = |why: &str| Problem::invalid(format!("the window {text:?} {why}, {EXAMPLE}"), "give it so");
        let parts = FORM.captures(&text).ok_or_else(|| refuse("is not [DAYS] START-END ZONE"))?;
        let number = |index| parts.get(index).and_then(|part| part.as_str().parse::<i16>().ok()).unwrap_or(0);
        let (start, end) = (number(2) * 60 + number(3), number(4) * 60 + number(5));
        if start >= 24 * 60 || end > 24 * 60 || start == end {
            return Err(refuse("needs two different times up to 24:00"));
        }
        let days = parse_days(&parts[1]).ok_or_else(|| refuse("needs days from Mon to Sun"))?;
        // Never this machine's own: whoever resumes the rollout may be somewhere else.
        let zone = parts.get(6).and_then(|name| TimeZone::get(name.as_str()).ok());
        let zone = zone.ok_or_else(|| refuse("needs a time zone that this machine knows"))?;
        Ok(Self { text, days, start, end, zone })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Window {
    fn opens_on(&self, date: Date) -> bool {
        self.days[usize::from(date.weekday().to_monday_zero_offset().unsigned_abs())]
    }

    fn is_open(&self, at: Timestamp) -> bool {
        let local = self.zone.to_datetime(at);
        let minute = i16::from(local.hour()) * 60 + i16::from(local.minute());
        let since_today = self.opens_on(local.date()) && minute >= self.start;
        if self.start < self.end {
            return since_today && minute < self.end;
        }
        since_today || (minute < self.end && local.date().yesterday().is_ok_and(|date| self.opens_on(date)))
    }

    fn next_opening(&self, after: Timestamp) -> Option<Zoned> {
        let (hour, minute) = (i8::try_from(self.start / 60).ok()?, i8::try_from(self.start % 60).ok()?);
        let dates = self.zone.to_datetime(after).date().series(jiff::Span::new().days(1)).take(8);
        let openings = dates
            .filter(|date| self.opens_on(*date))
            .filter_map(|date| self.zone.to_zoned(date.at(hour, minute, 0, 0)).ok());
        openings.into_iter().find(|opening| opening.timestamp() > after)
    }
}

/// The first moment from then on that is inside one of them.
pub fn opens(windows: &[Window], at: Timestamp) -> Option<Timestamp> {
    let next = || windows.iter().filter_map(|window| Some(window.next_opening(at)?.timestamp())).min();
    if closed(windows, at).is_none() { Some(at) } else { next() }
}

/// Why no node may start at this time, if that is so.
pub fn closed(windows: &[Window], at: Timestamp) -> Option<String> {
    if windows.is_empty() || windows.iter().any(|window| window.is_open(at)) {
        return None;
    }
    let next = windows.iter().filter_map(|window| window.next_opening(at)).min();
    Some(format!(
        "the window opens {}",
        next.map_or("later".into(), |next| next.strftime("%a %Y-%m-%d %H:%M %Z").to_string())
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(window: &str, time: &str) -> Option<String> {
        closed(&[window.parse().unwrap()], time.parse().unwrap())
    }

    #[test]
    fn a_night_belongs_to_the_day_that_it_begins_on() {
        // 2026-07-03 is a Friday, and Berlin is two hours ahead then.
        let weekdays = "Mon-Fri 22:00-06:00 Europe/Berlin";
        assert_eq!(at(weekdays, "2026-07-03T19:59:59Z").unwrap(), "the window opens Fri 2026-07-03 22:00 CEST");
        assert_eq!([at(weekdays, "2026-07-03T20:00:00Z"), at(weekdays, "2026-07-04T03:59:00Z")], [None, None]);
        for shut in ["2026-07-04T04:00:00Z", "2026-07-04T21:00:00Z", "2026-07-06T01:00:00Z"] {
            assert_eq!(at(weekdays, shut).unwrap(), "the window opens Mon 2026-07-06 22:00 CEST");
        }
        assert!(at(weekdays, "2026-01-02T20:30:00Z").is_some(), "in winter it opens an hour later");
    }

    #[test]
    fn it_is_read_as_people_write_it() {
        for text in ["sat, Sunday 2:00 – 24:00 utc", " Fri-Mon  2-6 UTC", "00:00-24:00 Etc/UTC", "Sat - Sun 23-03 UTC"]
        {
            assert_eq!(at(text, "2026-07-05T02:30:00Z"), None, "{text}");
        }
        for (text, why) in [
            ("2-6", "time zone"),
            ("2-6 Mars/Base", "time zone"),
            ("Fr 2-6 UTC", "days"),
            ("2-25 UTC", "24:00"),
            ("2-2 UTC", "different"),
            ("nights", "START-END"),
        ] {
            assert!(text.parse::<Window>().unwrap_err().detail.contains(why), "{text}");
        }
    }
}
