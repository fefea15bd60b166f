#Requires -RunAsAdministrator
<#
.SYNOPSIS
Checks on real Windows what cannot be checked under Wine. Exits 1 if any check fails.
.DESCRIPTION
Run it on a node with the agent installed. By itself it only reads.
.PARAMETER Disrupt
Also kills the agent, and restarts containerd and the kubelet. For a drained node.
.PARAMETER Reset
Also resets the node, which takes it out of its cluster, with a junction planted among its volumes.
#>
param([switch]$Disrupt, [switch]$Reset)
$ErrorActionPreference = 'Stop'
$agent = 'C:\Program Files\nodeagent\nodeagent.exe'
$script:failures = 0

function Test-That([string]$Claim, [scriptblock]$Holds) {
    try { $verdict = if (& $Holds) { 'ok' } else { 'FAILED' } } catch { $verdict = "FAILED ($($_.Exception.Message))" }
    if ($verdict -ne 'ok') { $script:failures++ }
    Write-Host "${verdict}: $Claim"
}

function Get-Answer { (& $agent @args -o json | Out-String | ConvertFrom-Json).nodes[0] }

function Test-Private([string]$Path) {
    $rules = @((Get-Acl $Path).GetAccessRules($true, $true, [Security.Principal.SecurityIdentifier]))
    $rules.Count -gt 0 -and -not ($rules | Where-Object { $_.IdentityReference.Value -notin 'S-1-5-18', 'S-1-5-32-544' })
}

function Get-ProcessId([string]$Service) { (Get-CimInstance Win32_Service -Filter "Name='$Service'").ProcessId }

$status = (Get-Answer status).status
$found = @((Get-Answer doctor).diagnosis.findings.id)
Test-That 'the agent answers on its pipe' { $status.agent.version }
Test-That 'only SYSTEM and Administrators can read its files' {
    -not (@(Get-Item C:\ProgramData\nodeagent) + @(Get-ChildItem C:\ProgramData\nodeagent -Recurse -Depth 1) | Where-Object { -not (Test-Private $_.FullName) })
}
Test-That 'its start is in the event log' {
    Get-WinEvent -FilterHashtable @{ LogName = 'Application'; ProviderName = 'nodeagent' } | Where-Object Message -Match 'serving'
}
Test-That 'its firewall rule exists once it is enrolled' { -not $status.agent.name -or (Get-NetFirewallRule -Name nodeagent) }
Test-That 'doctor agrees with Windows about the Containers feature' {
    (Get-WindowsFeature Containers).Installed -eq ($found -notcontains 'containers-feature-missing')
}
Test-That 'containerd answers over CRI' { $status.runtime.ready }
Test-That 'it knows this boot' { $status.system.boot_id }

if ($status.membership) {
    Test-That 'the kubelet runs, and needs containerd' {
        $kubelet = Get-Service kubelet
        $kubelet.Status -eq 'Running' -and $kubelet.ServicesDependedOn.Name -contains 'containerd'
    }
    Test-That 'the firewall lets in port 10250' { (Get-NetFirewallRule -Name kubelet | Get-NetFirewallPortFilter).LocalPort -eq 10250 }
    Test-That 'the pki link leads to the CA' { Test-Path C:\var\lib\kubelet\etc\kubernetes\pki\ca.crt }
    Test-That "a reset's plan names the CNI's HNS network, and not nat" {
        $notes = (Get-Answer reset --local --dry-run).plan.notes
        ($notes -match 'HNS network') -and -not ($notes -match 'HNS network nat$')
    }
} else {
    Write-Host 'skipped: the checks of a node that has joined'
}

if ($Disrupt) {
    Test-That 'Windows starts the agent again when it dies' {
        $before = Get-ProcessId nodeagent
        Stop-Process -Id $before -Force
        Start-Sleep 15
        (Get-ProcessId nodeagent) -notin 0, $before
    }
    Test-That 'a restart of containerd brings the kubelet back' {
        & $agent service restart containerd --local --yes | Out-Host
        $LASTEXITCODE -eq 0 -and (Get-Service kubelet).Status -eq 'Running'
    }
}

if ($Reset) {
    $data = New-Item -ItemType Directory (Join-Path $env:TEMP "nodeagent-$(Get-Random)")
    $canary = New-Item (Join-Path $data 'data')
    New-Item -ItemType Directory -Force C:\var\lib\kubelet\pods\check, C:\var\log\pods | Out-Null
    'C:\var\lib\kubelet\pods\check\volume', 'C:\var\log\pods\check' | ForEach-Object { New-Item -ItemType Junction $_ -Value $data.FullName | Out-Null }
    Test-That 'the reset succeeds' { & $agent reset --local --yes | Out-Host; $LASTEXITCODE -eq 0 }
    Test-That 'it followed no junction' { Test-Path $canary.FullName }
    Test-That 'the services and the firewall rule are gone' {
        -not (Get-Service kubelet, rancher-wins -ErrorAction SilentlyContinue) -and -not (Get-NetFirewallRule -Name kubelet -ErrorAction SilentlyContinue)
    }
    Test-That "the CNI's networks are gone" { -not (Get-HnsNetwork | Where-Object Name -Match '^(calico|cbr0|vxlan0|flannel)') }
    Remove-Item -Recurse $data.FullName
}
exit [int]($script:failures -gt 0)
