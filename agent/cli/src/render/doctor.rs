//! Findings.

use nodeagent_proto::{Diagnosis, Severity};

use super::text::hanging;

pub fn diagnosis(node: &str, Diagnosis { findings, unchecked, absence, expected, .. }: &Diagnosis) -> String {
    let mut lines = vec![match findings.len() {
        0 if unchecked.is_empty() => format!("{node}: no findings"),
        0 => format!("{node}: no findings in what could be checked"),
        1 => format!("{node}: 1 finding"),
        count => format!("{node}: {count} findings"),
    }];
    lines.extend(absence.iter().map(|absence| format!("     note: {absence}")));
    let expected: std::collections::BTreeSet<_> = expected.iter().map(|finding| &*finding.id).collect();
    lines.extend((!expected.is_empty()).then(|| format!(" expected: {}", Vec::from_iter(expected).join(", "))));
    for finding in findings {
        let severity = if finding.severity == Severity::Error { "error" } else { "warning" };
        lines.push(format!("\n{severity:>9}: {}{}", finding.id, if finding.fixable { " (fixable)" } else { "" }));
        lines.push(format!("     seen: {}", hanging(&finding.evidence, 11)));
        lines.push(format!("   remedy: {}", hanging(&finding.remedy, 11)));
    }
    lines.extend(
        unchecked.iter().map(|missing| format!("unchecked: {}: {}", missing.part, hanging(&missing.reason, 11))),
    );
    lines.join("\n")
}
