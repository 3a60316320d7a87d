//! The software bill of materials (SBOM), in CycloneDX's format.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use cargo_metadata::{DependencyKind, MetadataCommand, Package, PackageId};
use cyclonedx_bom::{
    models::{
        component::Classification,
        dependency::{Dependencies, Dependency},
        license::{LicenseChoice, Licenses},
    },
    prelude::*,
};

use super::{VERSION, build::target_triple};
use crate::{output, products::Product, root};

/// The SBOM of `products` on this machine's architecture, as JSON: the crates that they link, and glibc.
pub fn sbom(products: &[Product]) -> Result<Vec<u8>> {
    let metadata = resolve_alone(products)?;
    let mut components = Vec::new();
    let mut dependencies = Vec::new();
    for (id, linked) in link_graph(&metadata, products)? {
        components.push(crate_component(&metadata[id])?);
        dependencies.push(Dependency {
            dependency_ref: reference(&metadata[id]),
            dependencies: linked.into_iter().map(|id| reference(&metadata[id])).collect(),
            provides: Vec::new(),
        });
    }
    components.push(glibc_component()?);

    let subject = Component::new(Classification::Application, "azure-ccm", VERSION, None);
    let bom = Bom {
        // The default is random, which would give each build another digest.
        serial_number: None,
        metadata: Some(Metadata { component: Some(subject), ..Metadata::default() }),
        components: Some(Components(components)),
        dependencies: Some(Dependencies(dependencies)),
        spec_version: SpecVersion::V1_5,
        ..Bom::default()
    };
    let validation = bom.validate_version(SpecVersion::V1_5);
    ensure!(validation.passed(), "the SBOM is not valid: {validation:?}");
    let mut json = Vec::new();
    bom.output_as_json(&mut json, SpecVersion::V1_5)?;
    Ok(json)
}

/// Cargo's metadata for `products` and nothing else.
///
/// The workspace's own metadata has every feature that any test turns on, and so would list the simulator of Azure as
/// part of the programs. This asks about a scratch package that depends on the products, with the workspace's lock file.
fn resolve_alone(products: &[Product]) -> Result<cargo_metadata::Metadata> {
    let workspace = MetadataCommand::new().current_dir(root()).no_deps().exec()?;
    let mut manifest = "[workspace]\n[package]\nname = 'sbom'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n".to_owned();
    for product in products {
        let folder = find_package(&workspace, product)?.manifest_path.with_file_name("");
        manifest += &format!("[dependencies.{}]\npath = '{folder}'\n", product.package);
    }
    let scratch = tempfile::tempdir()?;
    fs::write(scratch.path().join("Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), scratch.path().join("Cargo.lock"))?;
    Ok(MetadataCommand::new()
        .current_dir(root())
        .manifest_path(scratch.path().join("Cargo.toml"))
        .other_options([format!("--filter-platform={}", target_triple())])
        .exec()?)
}

fn find_package<'a>(metadata: &'a cargo_metadata::Metadata, product: &Product) -> Result<&'a Package> {
    let package = metadata.packages.iter().find(|package| package.name == product.package);
    package.with_context(|| format!("there is no package {}", product.package))
}

/// Each package that is linked into `products`, with the packages that it links directly. Macros, build scripts and
/// tests leave no library in a program, so their dependencies are not followed.
fn link_graph<'a>(
    metadata: &'a cargo_metadata::Metadata,
    products: &[Product],
) -> Result<BTreeMap<&'a PackageId, BTreeSet<&'a PackageId>>> {
    let resolve = metadata.resolve.as_ref().context("Cargo resolved no dependencies")?;
    let mut to_visit = Vec::new();
    for product in products {
        to_visit.push(&find_package(metadata, product)?.id);
    }

    let mut graph = BTreeMap::new();
    while let Some(id) = to_visit.pop() {
        if graph.contains_key(id) {
            continue;
        }
        let mut linked = BTreeSet::new();
        for dependency in &resolve[id].deps {
            let is_normal = dependency.dep_kinds.iter().any(|info| info.kind == DependencyKind::Normal);
            let is_macro = metadata[&dependency.pkg].targets.iter().any(|target| target.is_proc_macro());
            if is_normal && !is_macro {
                linked.insert(&dependency.pkg);
            }
        }
        to_visit.extend(&linked);
        graph.insert(id, linked);
    }
    Ok(graph)
}

/// What the SBOM's entries call a crate. Cargo's own id has a path of the build machine.
fn reference(package: &Package) -> String {
    format!("{}@{}", package.name, package.version)
}

fn crate_component(package: &Package) -> Result<Component> {
    let version = package.version.to_string();
    let mut component = Component::new(Classification::Library, &package.name, &version, Some(reference(package)));
    component.purl = Some(Purl::new("cargo", &package.name, &version)?);
    component.licenses = package.license.as_deref().map(licenses).transpose()?;
    Ok(component)
}

fn glibc_component() -> Result<Component> {
    let answer = output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let version = answer.trim().trim_start_matches("glibc ");
    let mut component = Component::new(Classification::Library, "glibc", version, None);
    component.licenses = Some(licenses("LGPL-2.1-or-later")?);
    Ok(component)
}

fn licenses(expression: &str) -> Result<Licenses> {
    let expression = SpdxExpression::parse_lax(expression.to_owned())?;
    Ok(Licenses(vec![LicenseChoice::Expression(expression)]))
}
