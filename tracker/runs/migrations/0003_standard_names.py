from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("runs", "0002_steps_per_run")]
    operations = [
        migrations.RenameModel("RunNote", "RunChange"),
        migrations.RenameField("Run", "notable_steps", "visible_step_count"),
        migrations.RenameField("Run", "tool_trail", "recent_tool_hashes"),
        migrations.RenameField("Run", "head_rank", "root_rank"),
        migrations.RenameField("Step", "usage_below", "has_descendant_usage"),
        migrations.RenameField("Step", "better_call_json", "preferred_call_json"),
    ]
