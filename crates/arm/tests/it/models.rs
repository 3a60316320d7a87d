use std::{collections::HashSet, fmt::Debug};

use azure_ccm_arm::{Kind, Name, ResourceId, compute, network};
use proptest::prelude::*;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{id, seeded};

fn written_back<T: DeserializeOwned + Serialize + Debug>(document: &Value) -> Value {
    let model: T = serde_json::from_str(&document.to_string()).unwrap();
    serde_json::from_str(&serde_json::to_string(&model).unwrap()).unwrap()
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![Just(Value::Null), any::<i64>().prop_map(Value::from), ".{0,8}".prop_map(Value::from)];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map("[a-z]{1,4}", inner, 0..3).prop_map(|map| json!(map)),
        ]
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn unknown_null_and_empty_fields_survive_at_every_level(new in any_json()) {
        let rule = json!({"name": "r", "new": new, "properties": {"probe": {"id": "odd", "new": new}, "backendPort": null, "new": new}});
        let properties = json!({"loadBalancingRules": [rule], "probes": [], "outboundRules": null, "new": new});
        let balancer = json!({"tags": {}, "sku": {"tier": new}, "properties": properties, "new": new});
        prop_assert_eq!(written_back::<network::LoadBalancer>(&balancer), balancer);

        let nics = [json!({"properties": {"ipConfigurations": [{"properties": {"new": new}}], "new": new}})];
        let vm = json!({"properties": {"osProfile": {}, "networkProfileConfiguration": {"networkInterfaceConfigurations": nics}}});
        prop_assert_eq!(written_back::<compute::VirtualMachine>(&vm), vm);
    }

    #[test]
    fn names_that_differ_in_case_are_one(text in "[a-zA-Zéü_.-]{0,12}", other in "[a-zA-Zé_]{0,3}") {
        let (lower, upper) = (Name::from(text.to_lowercase()), Name::from(text.to_uppercase()));
        prop_assert_eq!(HashSet::from([lower.clone(), upper.clone()]).len(), 1);
        prop_assert_eq!(upper.cmp(&other.as_str().into()), text.to_lowercase().cmp(&other.to_lowercase()));
    }

    #[test]
    fn a_shared_head_does_not_change_the_order(head in "[a/é€]{0,40}", tails in ["[aAkK\u{212a}éÉ]{0,3}", "[aAkK\u{212a}éÉ]{0,3}"]) {
        let [left, right] = tails.map(|tail| format!("{head}{tail}"));
        let order = left.to_lowercase().cmp(&right.to_lowercase());
        prop_assert_eq!(Name::from(left.as_str()).cmp(&right.as_str().into()), order);
        prop_assert_eq!(HashSet::from([Name::from(left), right.into()]).len() == 1, order.is_eq());
    }

    #[test]
    fn no_text_breaks_an_id(text in "(/subscriptions/s|/resourceGroups/g|/providers/p|/é|/|.){0,8}") {
        let raw: ResourceId = serde_json::from_value(text.clone().into()).unwrap();
        prop_assert!(raw.parent().is_none_or(|parent| raw.is_within(&parent)));
        prop_assert!(text.parse::<ResourceId>().is_err() || raw.group().is_some());
    }
}

#[test]
fn an_id_knows_its_parts() {
    let vm = id(
        "/Subscriptions/S/resourcegroups/My-RG/providers/microsoft.Compute/virtualMachineScaleSets/set/virtualMachines/3",
    );
    assert_eq!(vm.kind(), Some(Kind::VirtualMachineScaleSetVM));
    assert_eq!(vm.parent(), Some(vm.group().unwrap().resource(Kind::VirtualMachineScaleSet, "SET")));
    assert_eq!(vm.parent().unwrap().parent(), None);
    assert!(!id(&format!("{vm}0")).is_within(&vm));
}
