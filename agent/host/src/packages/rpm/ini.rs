//! The sections of dnf's and yum's files, with each value's place, so that an edit changes nothing around it.

use std::ops::Range;

use crate::pattern;

pub struct Section<'a> {
    pub name: &'a str,
    /// Of all that follows its heading.
    pub place: Range<usize>,
    file: &'a str,
}

pub fn sections(file: &str) -> Vec<Section<'_>> {
    let headings: Vec<_> = pattern(r"(?m)^\x{feff}?\[([^\]\n]+)\].*").captures_iter(file).collect();
    let ends = headings.iter().skip(1).map(|next| next.get_match().start()).chain([file.len()]);
    let sections = headings.iter().zip(ends).filter_map(|(heading, end)| {
        Some(Section { name: heading.get(1)?.as_str(), place: heading.get_match().end()..end, file })
    });
    sections.collect()
}

impl<'a> Section<'a> {
    /// `key` is a pattern. A value goes on over indented lines, and the last one counts.
    pub fn find(&self, key: &str) -> Option<Range<usize>> {
        let line = pattern(&format!(r"(?mR)^(?:{key})[ \t]*=[ \t]*(.*(?:\r?\n[ \t]+[^\s#;].*)*)"));
        let value = line.captures_iter(&self.file[self.place.clone()]).last()?.get(1)?.range();
        Some(self.place.start + value.start..self.place.start + value.end)
    }

    pub fn list(&self, key: &str) -> Vec<&'a str> {
        let value = self.find(key).map_or("", |place| &self.file[place]);
        value.split([' ', '\t', ',', '\r', '\n']).filter(|word| !word.is_empty()).collect()
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.list(key).first().map(|word| ["1", "yes", "true", "on"].contains(&&*word.to_lowercase()))
    }

    pub fn is_enabled(&self) -> bool {
        self.flag("enabled").unwrap_or(true)
    }

    pub fn is_kubernetes(&self) -> bool {
        let is_per_minor = self.list("baseurl").into_iter().any(crate::packages::sources::is_per_minor);
        self.is_enabled() && (is_per_minor || self.name.to_lowercase().contains("kubernetes"))
    }
}
