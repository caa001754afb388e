{{- /*
A template, since Helm never upgrades what is in crds/. It outlives the release, and so do users' resources.
Helm will not touch an object that another release made, even one that is gone. Such a CRD is used as it
is while it equals ours.
*/}}
{{- if .Values.crd.manage }}
{{- $crd := .Files.Get "files/crd.yaml" | fromYaml }}
{{- $name := $crd.metadata.name }}
{{- $checksum := toJson $crd.spec | sha256sum }}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- $notes := dig "metadata" "annotations" dict $live }}
{{- $owner := list (get $notes "meta.helm.sh/release-namespace") (get $notes "meta.helm.sh/release-name") }}
{{- if or (not $live) (deepEqual $owner (list .Release.Namespace .Release.Name)) }}
{{- $added := dict "helm.sh/resource-policy" "keep" "kvbaton.io/checksum" $checksum }}
{{- toYaml (merge $crd (dict "metadata" (dict "annotations" $added))) }}
{{- else if ne (get $notes "kvbaton.io/checksum") $checksum }}
{{- fail (printf "the CRD %s differs from this chart's and is not this release's. Keep it with --set crd.manage=false, or hand it to this release and try again:\n\n  kubectl label --overwrite crd %s app.kubernetes.io/managed-by=Helm\n  kubectl annotate --overwrite crd %s meta.helm.sh/release-namespace=%s meta.helm.sh/release-name=%s\n" $name $name $name .Release.Namespace .Release.Name) }}
{{- end }}
{{- end }}
