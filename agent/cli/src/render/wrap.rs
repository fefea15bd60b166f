//! Breaking lines at words, for a terminal. What goes to a pipe or a file stays one line, for grep.

use console::{Term, measure_text_width};
use textwrap::{Options, WordSeparator, WordSplitter};

/// Narrower than this, a column of words is harder to read than a line that runs over.
const NARROWEST: usize = 16;

pub fn width_of(term: &Term) -> Option<usize> {
    term.size_checked().map(|(_, columns)| usize::from(columns)).filter(|_| term.is_term())
}

/// A path, a URL or a version is never cut.
fn options(width: usize) -> Options<'static> {
    Options::new(width)
        .break_words(false)
        .word_separator(WordSeparator::AsciiSpace)
        .word_splitter(WordSplitter::NoHyphenation)
}

/// Where the text begins after a label such as `  warning: ` or `   3. `.
fn hang_of(line: &str) -> usize {
    let plain = console::strip_ansi_codes(line);
    let indent = plain.len() - plain.trim_start().len();
    let label = plain.trim_start().split(' ').next().unwrap_or_default();
    let is_label = label.len() <= 12
        && (label.ends_with(':') || label.strip_suffix('.').is_some_and(|it| it.parse::<u32>().is_ok()));
    if is_label { indent + label.len() + 1 } else { indent }
}

/// Lines with a gap in them are rows of tables, which lay themselves out.
pub fn text(text: &str, width: Option<usize>) -> String {
    let Some(width) = width else { return text.into() };
    let wrap = |line: &str| match measure_text_width(line) <= width
        || line.trim().trim_end_matches("  (done)").contains("  ")
    {
        true => line.to_owned(),
        false => textwrap::fill(line, options(width).subsequent_indent(&" ".repeat(hang_of(line)))),
    };
    text.split('\n').map(wrap).collect::<Vec<_>>().join("\n")
}

/// Breaks the cells of the widest columns, as far as it takes for the table to fit. Two blanks part its columns.
pub fn cells(header: &[&str], rows: &mut [Vec<String>], width: usize) {
    let measure = |cell: &str, by: char| cell.split(['\n', by]).map(measure_text_width).max().unwrap_or(0);
    let widest = |at: usize, by: char| {
        let heading = header.get(at).map_or(0, |heading| measure_text_width(heading));
        rows.iter().filter_map(|row| row.get(at)).map(|cell| measure(cell, by)).fold(heading, usize::max)
    };
    let count = rows.iter().map(Vec::len).max().unwrap_or(0);
    let mut widths: Vec<_> = (0..count).map(|at| (widest(at, '\n'), widest(at, ' ').max(NARROWEST))).collect();
    // A hash in the last column would otherwise have the terminal break every row.
    widths.last_mut().into_iter().for_each(|(_, least)| *least = (*least).min(NARROWEST * 2));
    while widths.iter().map(|(width, _)| width + 2).sum::<usize>() > width + 2 {
        let Some((width, _)) = widths.iter_mut().filter(|(width, least)| width > least).max() else { break };
        *width -= 1;
    }
    for (cell, (width, _)) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&widths)) {
        *cell = textwrap::fill(cell, options(*width).break_words(true));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_breaks_between_words_and_hangs_under_its_label() {
        let line = "  warning: the file /etc/a-long-path/that-is-never-cut is missing";
        assert_eq!(
            text(line, Some(30)),
            "  warning: the file\n           /etc/a-long-path/that-is-never-cut\n           is missing"
        );
        assert_eq!(text(line, None), line);
    }

    #[test]
    fn a_table_gives_way_in_its_prose() {
        let mut rows = [vec!["node-with-a-long-name".to_owned(), "upgrade it from one version to the next".into()]];
        cells(&["NODE", "WORK"], &mut rows, 45);
        assert_eq!(rows[0], ["node-with-a-long-name", "upgrade it from one\nversion to the next"]);
    }
}
