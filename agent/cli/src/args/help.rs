//! What `--help` says below the flags: examples, and the exit codes.

use clap::{Command, CommandFactory};

use super::Cli;

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 usage, 3 refused with nothing changed, \
                          4 findings, 5 failed and rolled back, 130 interrupted.";

const FIRST_STEPS: &str = "
nodeagent init
nodeagent adopt --all
nodeagent doctor --all
nodeagent upgrade --all --to 1.33 --dry-run";

/// A command's help has each line that runs it, or one of its subcommands.
const EXAMPLES: &str = "
nodeagent init
nodeagent adopt --all
nodeagent identity list
nodeagent identity issue-user ci --role operator --out ./ci
nodeagent identity issue-node w3 --address 192.0.2.13 --out ./w3
nodeagent identity token w3 --ttl 2h >token
nodeagent identity revoke ci
nodeagent identity revoke --serial 1f2e3d
nodeagent identity sync  # when doctor finds a node that lacks a revocation
nodeagent identity backup-key
nodeagent identity backup-key --replace  # after a loss or a leak
nodeagent identity renew
nodeagent identity renew w1
nodeagent identity rotate
nodeagent identity rotate --finish  # once users have new identities
sudo ./nodeagent install --token-file token  # from `identity token`; then `adopt --agent`
sudo ./nodeagent install --identity ./w3  # from `identity issue-node`
nodeagent adopt --agent w3=192.0.2.13  # a machine that was installed with a token
nodeagent uninstall w1
sudo nodeagent uninstall --local
nodeagent self-update --all
nodeagent self-update w9 --binary nodeagent.exe
sudo nodeagent serve
nodeagent status
nodeagent status w1
nodeagent status --all
nodeagent doctor w1
nodeagent doctor w1 --fix
nodeagent doctor --all
nodeagent logs kubelet w1 -f
nodeagent logs kube-apiserver cp
nodeagent audit w1 --limit 100
nodeagent audit --since 7d
nodeagent report
nodeagent report -o csv >nodes.csv
nodeagent os updates --all
nodeagent os patch --all --canary --max-unavailable 10%
nodeagent os patch -l pool=web --all-updates --no-reboot
nodeagent config diff
nodeagent config diff -f gpu.yaml
nodeagent config apply --all
nodeagent config apply -f gpu.yaml -l pool=gpu --canary
nodeagent service status kubelet --all
nodeagent service start kubelet w1
nodeagent service stop kubelet w1
nodeagent service restart containerd -l pool=gpu
nodeagent service enable kubelet w1
nodeagent service disable kubelet w1
nodeagent service create kubelet w9
nodeagent service delete kubelet w9
nodeagent packages list --all
nodeagent packages pin 1.32.3 w1
nodeagent packages pin --containerd 1.7 --all
nodeagent packages unpin w1
nodeagent reset w1  # after `nodeagent drain w1 --ignore-daemonsets`
kubeadm token create --print-join-command | nodeagent join --agent w3=192.0.2.13 --command - --yes
nodeagent network clean w1 --dry-run
nodeagent network restore w1
nodeagent certs list --all
nodeagent certs renew --all
nodeagent etcd status
nodeagent etcd defrag
nodeagent etcd backup --to s3://backups/etcd --keep 14
nodeagent etcd restore s3://backups/etcd  # its newest
nodeagent etcd restore etcd.db --gone cp3
nodeagent etcd snapshot cp --out etcd.db
nodeagent etcd verify etcd.db
nodeagent operations list w1
nodeagent operations show w1
nodeagent operations watch w1
nodeagent operations resume w1
nodeagent operations cancel w1
nodeagent nodes -o wide
nodeagent nodes -l pool=gpu --watch
nodeagent describe w1
nodeagent describe w1 --pod default/web-0
nodeagent label w1 pool=gpu --overwrite
nodeagent label -l zone=a legacy-
nodeagent taint w1 gpu=true:NoSchedule
nodeagent taint w1 gpu:NoSchedule-
nodeagent cordon w1
nodeagent cordon w1 --reason 'new disk' --until 4h
nodeagent uncordon -l pool=gpu
nodeagent drain w1 --ignore-daemonsets
nodeagent upgrade w1 --to 1.32.3 --strategy rejoin
nodeagent upgrade --all --to 1.33.4 --canary
nodeagent upgrade --all --to 1.34 --strategy auto  # from 1.32, with one drain for each worker
nodeagent upgrade --all --to 1.34.3 --no-drain  # a patch, under running pods
nodeagent upgrade --all --to 1.33.4 --os-patch -f settings.yaml  # one drain for all three
nodeagent reboot --all --if-required --max-unavailable 10%
nodeagent rollouts list
nodeagent rollouts show
nodeagent rollouts watch
nodeagent rollouts pause
nodeagent rollouts resume
nodeagent rollouts abort
nodeagent controller install
nodeagent controller install --settings settings.yaml --allow-rejoin
nodeagent controller install --identity-only  # then install the Helm chart
nodeagent controller uninstall
nodeagent controller run --listen 127.0.0.1:10281
nodeagent add --agent w3=192.0.2.13 --label pool=gpu --taint gpu=true:NoSchedule
nodeagent add --agent cp3=192.0.2.3 --control-plane
nodeagent remove w3
nodeagent remove w3 --gone
nodeagent remove w3 --management-kubeconfig rancher.yaml
nodeagent machines audit --management-kubeconfig rancher.yaml
nodeagent machines repair --management-kubeconfig rancher.yaml --cluster shop
nodeagent daemonsets status
nodeagent daemonsets status kube-system/cilium
nodeagent daemonsets roll kube-system/cilium --drain --canary
nodeagent rollback w1
nodeagent openapi >openapi.json
source <(nodeagent completions bash)";

/// The command line, with its examples.
pub fn command() -> Command {
    let top = Cli::command().after_help(format!("{}\n\n{EXIT_CODES}", listed(FIRST_STEPS.lines().skip(1))));
    top.mut_subcommands(|command| with_examples(command, "nodeagent"))
}

fn with_examples(command: Command, parent: &str) -> Command {
    let path = format!("{parent} {}", command.get_name());
    let runs_it = |line: &&str| {
        let typed = line.split('#').next().unwrap_or_default();
        typed.split_once(&path).is_some_and(|(_, rest)| rest.is_empty() || rest.starts_with(' '))
    };
    let examples = listed(EXAMPLES.lines().filter(runs_it));
    command.after_help(examples).mut_subcommands(|command| with_examples(command, &path))
}

fn listed<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    lines.fold("Examples:".into(), |text, line| format!("{text}\n  {line}"))
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;

    fn lacking_examples(command: &Command) -> Vec<String> {
        let has_one = command.get_after_help().is_some_and(|help| help.to_string().contains("nodeagent "));
        let below = command.get_subcommands().filter(|command| !command.is_hide_set()).flat_map(lacking_examples);
        below.chain((!has_one).then(|| command.get_name().to_owned())).collect()
    }

    /// Why the command in this line of shell is not understood, if it has one.
    fn misuse(line: &str) -> Option<String> {
        let words = shlex::split(line.trim_end_matches(')').trim_start_matches("source <("))?;
        let is_start = |at: &usize| {
            ["nodeagent", "./nodeagent"].contains(&&*words[*at])
                && (*at == 0 || ["sudo", "|", "&&"].contains(&&*words[at - 1]))
        };
        let start = (0..words.len()).find(is_start)?;
        let own = words[start..].iter().take_while(|word| !word.starts_with(['>', '<', '|', '&']));
        command().try_get_matches_from(own).err().map(|error| format!("{line}\n{error}"))
    }

    #[test]
    fn every_command_has_an_example_and_each_is_understood() {
        assert_eq!(lacking_examples(&command()), [""; 0]);
        assert!(misuse("true | nodeagent upgrade w1 --too 1.32 >out").is_some());
        assert_eq!(EXAMPLES.lines().chain(FIRST_STEPS.lines()).filter_map(misuse).collect::<Vec<_>>(), [""; 0]);
    }

    #[test]
    fn a_command_has_only_its_own_examples() {
        let help = command().find_subcommand("rollback").unwrap().get_after_help().unwrap().to_string();
        assert_eq!(help, "Examples:\n  nodeagent rollback w1");
    }

    #[test]
    fn the_commands_in_the_manual_are_understood() {
        let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let pages = fs::read_dir(top.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        let pages = pages.filter(|page| page.extension().is_some_and(|kind| kind == "md"));
        let mut lines = Vec::new();
        for page in pages.chain([top.join("README.md")]) {
            let text = fs::read_to_string(page).unwrap().replace("\\\n", " ");
            let blocks = text.split("```").skip(1).step_by(2);
            let typed = blocks.filter(|block| block.starts_with("sh\n") || block.starts_with("powershell\n"));
            lines.extend(typed.flat_map(str::lines).map(str::to_owned));
        }
        assert!(lines.iter().filter(|line| line.starts_with("nodeagent ")).count() > 30);
        assert_eq!(lines.iter().filter_map(|line| misuse(line)).collect::<Vec<_>>(), [""; 0]);
    }
}
