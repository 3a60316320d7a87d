//! Configured tags, and Azure's rules for them.

use crate::{REQUIRED, read_with, refusal, warnings};

#[test]
fn the_map_overrides_the_list_without_case() {
    let resources = read_with("tags: ' a = 1,b=2,'\ntagsMap: {B: 'x=y'}\nsystemTags: 'Aks-, k8s'").config.resources;
    let tags: Vec<_> = resources.tags().into_iter().map(|(key, value)| format!("{key}:{value}")).collect();
    assert_eq!(tags, ["B:x=y", "a:1"]);
    assert_eq!(resources.system_tags(), ["aks-", "k8s"]);
}

#[test]
fn the_reserved_value_keeps_the_spaces_that_make_azure_accept_it() {
    let tags = read_with("tags: 'a= null ,b=NuLL '\ntagsMap: {c: ' null', d: ' other '}").config.resources.tags();
    assert_eq!(tags.into_values().collect::<Vec<_>>(), [" null ", "NuLL ", " null", "other"]);
}

#[test]
fn a_tag_that_azure_would_refuse_is_named() {
    let many: String = (0..51).map(|at| format!("t{at}=x,")).collect();
    for (keys, clue) in [
        ("tags: team=null".to_owned(), ":4: tags: the value of tag \"team\" is `null`"),
        ("tagsMap: {team: 'NULL'}".into(), ":4: tagsMap: the value of tag \"team\" is `null`"),
        ("tagsMap: {kubernetes.io/cluster: owned}".into(), "\"kubernetes.io/cluster\" has one of"),
        (format!("tags: team={}", "x".repeat(257)), "more than 256 characters"),
        (format!("tags: {}=x", "k".repeat(513)), "more than 512 characters"),
        (format!("tags: {many}"), "51 tags"),
    ] {
        let message = refusal(format!("{REQUIRED}{keys}"));
        assert!(message.contains(clue), "{message}");
    }
    assert!(read_with(&format!("tags: team=null\ntagsMap: {{Team: {}}}", "é".repeat(256))).warnings.is_empty());
}

#[test]
fn no_tag_is_removed_while_an_item_cannot_be_understood() {
    for keys in [
        "tags: a=1,owner:me\nsystemTags: aks-",
        "tags: a=1;b=2\nsystemTags: aks-",
        "tagsMap: {a: 1, '': 2}\nsystemTags: aks-",
        "tags: a=1\nsystemTags: aks-*",
        "tags: a=1\nsystemTags: aks-;cost",
    ] {
        let loaded = read_with(keys);
        assert_eq!(loaded.config.resources.system_tags(), [""; 0], "{keys}");
        assert!(warnings(&loaded)[0].ends_with("no tag is removed"), "{keys}");
    }
}
