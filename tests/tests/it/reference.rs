//! The reference pages say what the code declares. `cargo xtask docs` writes those that are generated.

use std::collections::BTreeSet;

use azure_ccm_config::{Config, KeyGroup};
use clap::Command;

const GENERATED: &str = "<!-- `cargo xtask docs` writes the rest of this page from the code. -->\n";

fn page(name: &str) -> (std::path::PathBuf, String) {
    let path = xtask::root().join("docs").join(name);
    let text = std::fs::read_to_string(&path).unwrap();
    (path, text)
}

fn hold(name: &str, generated: &str) {
    let (path, text) = page(name);
    let (introduction, rest) = text.split_once(GENERATED).unwrap();
    if std::env::var_os("WRITE_DOCS").is_some() {
        std::fs::write(path, [introduction, GENERATED, generated].concat()).unwrap();
    } else {
        assert!(rest == generated, "docs/{name} is out of date: run `cargo xtask docs`");
    }
}

fn table<const N: usize>(title: &str, heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let line = |cells: [String; N]| {
        format!(
            "| {} |\n",
            cells.map(|cell| cell.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|")).join(" | ")
        )
    };
    format!(
        "\n## {title}\n\n{}|{}\n{}",
        line(heads.map(Into::into)),
        "---|".repeat(N),
        rows.map(line).collect::<String>()
    )
}

fn code(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{text}`") }
}

fn key_groups() -> Vec<KeyGroup> {
    [Config::keys(), Config::nested_keys()].concat()
}

fn programs() -> [Command; 2] {
    [azure_ccm::command(), azure_ccm_node_manager::command()]
}

#[test]
fn the_configuration_page_is_current() {
    let section = |group: KeyGroup| {
        let rows =
            group.keys.into_iter().map(|key| [code(key.name), key.kind, code(&key.default), key.description.into()]);
        table(group.title, ["Key", "Value", "Default", "Meaning"], rows)
    };
    hold("configuration.md", &key_groups().into_iter().map(section).collect::<String>());
}

#[test]
fn the_annotations_page_is_current() {
    let rows =
        azure_ccm_lb::annotation_reference().iter().map(|row| [code(row.key), row.value.into(), row.effect.into()]);
    hold("annotations.md", &table("Reference", ["Annotation", "Value", "Effect"], rows));
}

#[test]
fn the_charts_admission_rules_are_current() -> anyhow::Result<()> {
    let path = xtask::root().join("deploy/azure-ccm/admission-rules.json");
    let rules = serde_json::to_string_pretty(&azure_ccm_lb::admission_rules())? + "\n";
    if std::env::var_os("WRITE_DOCS").is_some() {
        std::fs::write(&path, &rules)?;
    }
    assert!(std::fs::read_to_string(path)? == rules, "admission-rules.json is out of date: run `cargo xtask docs`");
    Ok(())
}

#[test]
fn the_flags_page_is_current() {
    let section = |program: Command| {
        let rows = program.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(|flag| {
            let default: Vec<_> = flag.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
            Some([
                code(&format!("--{}", flag.get_long()?)),
                code(&default.join(",")),
                flag.get_help()?.to_string().replace('*', "\\*"),
            ])
        });
        table(program.get_name(), ["Flag", "Default", "Meaning"], rows)
    };
    hold("flags.md", &programs().map(section).concat());
}

#[test]
fn the_compatibility_table_has_each_key_flag_and_annotation_once() {
    let (_, text) = page("compatibility.md");
    let (_, table) = text.split_once("| Name | Standing | How |\n|---|---|---|\n").unwrap();
    let mut listed = BTreeSet::new();
    let inert: BTreeSet<_> = programs().iter().flat_map(|program| flags(program, true)).collect();
    for row in table.lines().take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let (standing, how) = (cells[2], cells[3]);
        assert!(
            standing == "working" || (["departing", "refused", "ours"].contains(&standing) && !how.is_empty()),
            "{row}"
        );
        for name in cells[1].split('`').skip(1).step_by(2) {
            assert!(listed.insert(name.to_owned()), "{name} is listed twice");
            assert!(standing == "departing" || !inert.contains(name), "{name} has no effect");
        }
    }
    let keys = key_groups().into_iter().flat_map(|group| group.keys).map(|key| key.name.to_owned());
    let annotations = azure_ccm_lb::annotation_reference().iter().map(|row| row.key.to_owned());
    let active: Vec<_> = programs().iter().flat_map(|program| flags(program, false)).collect();
    let declared: BTreeSet<_> = keys.chain(annotations).chain(active).chain(inert).collect();
    assert_eq!(declared.symmetric_difference(&listed).collect::<Vec<_>>(), [""; 0]);
}

fn flags(program: &Command, are_inert: bool) -> Vec<String> {
    program
        .get_arguments()
        .filter(|flag| flag.is_hide_short_help_set() == are_inert)
        .filter_map(|flag| Some(format!("--{}", flag.get_long()?)))
        .collect()
}
