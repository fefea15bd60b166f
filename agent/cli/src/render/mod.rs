//! Values as text for people.

mod board;
pub mod daemonsets;
pub mod doctor;
pub mod etcd;
mod live;
pub mod machines;
pub mod node;
pub mod plan;
pub mod report;
pub mod rollout;
pub mod status;
pub mod text;
pub mod timeline;
pub mod upkeep;
pub mod wrap;

pub use board::Board;
use jiff::{SignedDuration, Timestamp};
pub use live::Live;
use nodeagent_proto::printable;

/// Made to fit the terminal, with room for an indent.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut rows: Vec<Vec<_>> = rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    if let Some(width) = wrap::width_of(&console::Term::stdout()) {
        wrap::cells(header, &mut rows, width.saturating_sub(2));
    }
    unwrapped_table(header, rows)
}

/// One line for each row.
pub fn unwrapped_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

pub fn bytes(count: u64) -> String {
    indicatif::HumanBytes(count).to_string()
}

/// In the largest unit that gives at least two of it.
pub fn rough(duration: SignedDuration) -> String {
    let seconds = duration.as_secs().abs();
    let units = [(365 * 86400, "years"), (86400, "days"), (3600, "h"), (60, "min")];
    let (length, name) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "s"));
    format!("{} {name}", seconds / length)
}

pub fn since(time: Timestamp) -> String {
    rough(Timestamp::now().duration_since(time))
}
