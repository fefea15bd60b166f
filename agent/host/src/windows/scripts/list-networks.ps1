# Without the Containers feature there is no HNS, and so no network.
$networks = @(if (Get-Service -Name hns -ErrorAction SilentlyContinue) { Get-HnsNetwork })
# In ASCII, since the console's code page differs from one language to the next.
[regex]::Replace((ConvertTo-Json -Compress -Depth 10 -InputObject $networks), '[^ -~]', { '\u{0:x4}' -f [int][char]$args[0].Value })
