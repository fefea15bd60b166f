//! A rollout's progress on stderr: a table that is redrawn on a terminal, and plain lines elsewhere.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use console::{Term, style, truncate_str};
use indicatif::{ProgressBar, ProgressStyle};
use nodeagent_fleet::rollout::{NodePhase, Rollout};
use nodeagent_proto::printable;

use super::{
    rollout::{headline, nodes, progress},
    text::{hanging, to_stderr},
};

#[derive(Default)]
struct Said {
    last: String,
    /// By node, and under "" for the whole.
    states: HashMap<String, String>,
}

pub struct Board {
    area: ProgressBar,
    said: Mutex<Said>,
}

impl Board {
    pub fn new() -> Self {
        let look = ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_spinner());
        Self { area: ProgressBar::new_spinner().with_style(look), said: Mutex::default() }
    }

    fn said(&self) -> MutexGuard<'_, Said> {
        self.said.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn say(&self, node: Option<&str>, text: &str) {
        let line = printable(&node.map_or(text.to_owned(), |node| format!("{node}: {text}")));
        if self.area.is_hidden() {
            to_stderr(&hanging(&line, 4));
        } else if node.is_none() {
            self.area.println(super::wrap::text(&line, super::wrap::width_of(&console::Term::stderr())));
        }
        self.said().last = if node.is_some() { line } else { String::new() };
    }

    fn is_news(&self, subject: &str, state: String) -> bool {
        self.said().states.insert(subject.into(), state.clone()) != Some(state)
    }

    pub fn draw(&self, rollout: &Rollout) {
        if self.area.is_hidden() {
            if rollout.header.phase.is_active()
                && rollout.count(|stage| stage == NodePhase::Waiting || stage.is_busy()) > 0
                && self.is_news("", format!("{} {}", rollout.header.phase, progress(rollout)))
            {
                to_stderr(&headline(rollout));
            }
            return;
        }
        // What does not fit the screen is what has ended well, and then what is far down the line.
        let (height, width) = Term::stderr().size();
        let mut rows: Vec<_> = rollout.targets.iter().enumerate().collect();
        rows.sort_by_key(|(_, target)| {
            (!target.stage.is_busy(), !target.stage.is_failure(), target.stage != NodePhase::Waiting)
        });
        rows.truncate(usize::from(height).saturating_sub(6).clamp(1, 20));
        rows.sort_by_key(|(at, _)| *at);
        let fit = |line: &str| truncate_str(line, usize::from(width).saturating_sub(1), "…").into_owned();
        let table: Vec<_> = nodes(rows.into_iter().map(|(_, target)| target)).lines().map(fit).collect();
        let last = fit(self.said().last.lines().next().unwrap_or_default());
        self.area.set_message(format!(
            "{}\n{}\n{}",
            table.join("\n"),
            style(fit(&headline(rollout))).bold().for_stderr(),
            style(last).dim().for_stderr()
        ));
    }

    /// For a watcher, who has only the stored state to tell what has changed.
    pub fn follow(&self, rollout: &Rollout) {
        for target in
            rollout.targets.iter().filter(|target| self.area.is_hidden() && target.stage != NodePhase::Waiting)
        {
            let state = target.step.clone().unwrap_or(target.stage.to_string());
            if self.is_news(&target.name, state.clone()) {
                self.say(Some(&target.name), &state);
            }
        }
        self.draw(rollout);
    }

    pub fn finish(&self) {
        self.area.finish_and_clear();
    }
}
