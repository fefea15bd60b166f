//! The auditor's table, for people and for spreadsheets.

use nodeagent_fleet::report::{Backup, Row};
use nodeagent_proto::{Context, RebootAnswer, Result};

use super::{since, table};

const UNKNOWN: &str = "unknown";

fn count(items: Option<&Vec<String>>) -> String {
    items.map_or(UNKNOWN.into(), |items| items.len().to_string())
}

fn reboot(row: &Row) -> &'static str {
    match row.reboot.as_ref().map(|need| need.answer) {
        Some(RebootAnswer::Required) => "due",
        Some(RebootAnswer::NotRequired) => "no",
        _ => UNKNOWN,
    }
}

/// What lies behind a row's numbers.
fn details(row: &Row) -> Vec<String> {
    let list = |lead: &str, items: &Option<Vec<String>>| {
        items.as_ref().filter(|all| !all.is_empty()).map(|all| format!("{lead} {}", all.join(", ")))
    };
    let reboot = row.reboot.as_ref().filter(|need| need.answer == RebootAnswer::Required);
    let all = [
        row.absence.as_ref().map(ToString::to_string),
        list("security updates of", &row.security_updates),
        reboot.map(|need| format!("a reboot is due: {}", need.reason)),
        list("drift in", &row.drift),
        list("set on the node:", &row.local_settings),
        list("doctor finds", &row.findings),
    ];
    all.into_iter().flatten().map(|text| format!("{}: {text}", row.node)).collect()
}

pub fn text(rows: &[Row], backup: &Result<Option<Backup>>) -> String {
    let cells = |row: &Row| {
        let left = |expires| if expires < jiff::Timestamp::now() { "EXPIRED".into() } else { since(expires) };
        vec![
            row.node.clone(),
            row.kubelet.map_or(UNKNOWN.into(), String::from),
            row.running_kernel.clone(),
            count(row.security_updates.as_ref()),
            reboot(row).into(),
            row.certificate.as_ref().map_or(UNKNOWN.into(), |first| left(first.expires)),
            count(row.drift.as_ref()),
            count(row.findings.as_ref()),
        ]
    };
    let backup = match backup {
        Ok(Some(Backup { at, by, place, .. })) => format!("{} ago, by {by}, to {place}", since(*at)),
        Ok(None) => "none is on record".into(),
        Err(_) => UNKNOWN.into(),
    };
    let headings = ["NODE", "KUBELET", "KERNEL", "SECURITY", "REBOOT", "CERTS", "DRIFT", "FINDINGS"];
    let details: Vec<_> = rows.iter().flat_map(details).collect();
    let parts = [table(&headings, rows.iter().map(cells)), details.join("\n"), format!("Last backup: {backup}")];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// A spreadsheet would run a cell that begins as a formula does, and nodes and people choose some of this text.
fn as_text(cell: String) -> String {
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell }
}

pub fn csv(rows: &[Row], backup: &Result<Option<Backup>>) -> Result<String> {
    let backup = backup
        .as_ref()
        .map_or(UNKNOWN.into(), |found| found.as_ref().map(|it| format!("{:.0}", it.at)).unwrap_or_default());
    let names = |items: &Option<Vec<String>>| items.clone().unwrap_or_default().join("; ");
    let columns = |row: &Row| {
        [
            ("node", row.node.clone()),
            ("ready", row.ready.to_string()),
            ("taken_out", row.absence.as_ref().map(ToString::to_string).unwrap_or_default()),
            ("kubelet", row.kubelet.map_or(UNKNOWN.into(), String::from)),
            ("runtime", row.runtime.clone()),
            ("os", row.os.clone()),
            ("agent", row.agent.clone().unwrap_or(UNKNOWN.into())),
            ("running_kernel", row.running_kernel.clone()),
            ("newest_kernel", row.newest_kernel.clone().unwrap_or_default()),
            ("updates", row.updates.map_or(UNKNOWN.into(), |count| count.to_string())),
            ("security_updates", count(row.security_updates.as_ref())),
            ("security_packages", names(&row.security_updates)),
            ("stale_services", names(&row.stale_services)),
            ("reboot", reboot(row).into()),
            ("reboot_reason", row.reboot.as_ref().map(|need| need.reason.clone()).unwrap_or_default()),
            ("first_certificate", row.certificate.as_ref().map(|first| first.name.clone()).unwrap_or_default()),
            ("expires", row.certificate.as_ref().map_or(UNKNOWN.into(), |first| format!("{:.0}", first.expires))),
            ("drift", count(row.drift.as_ref())),
            ("drifted_settings", names(&row.drift)),
            ("local_settings", names(&row.local_settings)),
            ("findings", count(row.findings.as_ref())),
            ("finding_ids", names(&row.findings)),
            ("last_backup", backup.clone()),
        ]
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(columns(&Row::default()).map(|(heading, _)| heading)).context("writing CSV")?;
    rows.iter()
        .try_for_each(|row| writer.write_record(columns(row).map(|(_, cell)| as_text(cell))))
        .context("writing CSV")?;
    String::from_utf8(writer.into_inner().context("writing CSV")?).context("writing CSV")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_text_stays_one_cell_of_text_and_what_is_unknown_is_not_zero() {
        let row =
            Row { node: "w1".into(), os: "=HYPERLINK(\"x\"),\nb".into(), drift: Some(Vec::new()), ..Row::default() };
        let text = csv(&[row], &Ok(None)).unwrap();
        let read: Vec<std::collections::HashMap<String, String>> =
            csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect();
        assert_eq!(
            ["os", "security_updates", "drift"].map(|column| &*read[0][column]),
            ["'=HYPERLINK(\"x\"),\nb", "unknown", "0"]
        );
    }
}
