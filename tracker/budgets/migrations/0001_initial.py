import django.db.models.deletion
import tracker.budgets.models
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Pulse',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('since_us', models.BigIntegerField()),
                ('until_us', models.BigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name='AuditEntry',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at_us', models.BigIntegerField()),
                ('actor', models.TextField()),
                ('action', models.CharField(choices=[('budget_created', 'Budget Created'), ('budget_changed', 'Budget Changed'), ('budget_deleted', 'Budget Deleted'), ('granted', 'Granted'), ('denied', 'Denied'), ('run_stopped', 'Run Stopped'), ('agent_suspended', 'Agent Suspended'), ('agent_resumed', 'Agent Resumed'), ('loop_guard_changed', 'Loop Guard Changed')], max_length=20)),
                ('summary', models.TextField()),
                ('budget_id', models.BigIntegerField(null=True)),
                ('agent', models.TextField(blank=True)),
                ('trace_id', models.CharField(blank=True, max_length=32)),
                ('project', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='audit_entries', to='accounts.project')),
            ],
            options={
                'ordering': ['-id'],
            },
        ),
        migrations.CreateModel(
            name='Budget',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('agent', models.CharField(blank=True, max_length=200)),
                ('user', models.CharField(blank=True, max_length=200)),
                ('period', models.CharField(choices=[('run', 'Run'), ('hour', 'Hour'), ('day', 'Day'), ('week', 'Week'), ('month', 'Month'), ('total', 'Total')], max_length=10)),
                ('unit', models.CharField(choices=[('usd', 'Usd'), ('tokens', 'Tokens')], max_length=10)),
                ('limit', models.BigIntegerField()),
                ('action', models.CharField(choices=[('alert', 'Alert'), ('stop', 'Stop'), ('pause', 'Pause')], default='alert', max_length=10)),
                ('on_outage', models.CharField(choices=[('stop', 'Stop'), ('continue', 'Continue')], default='stop', max_length=10)),
                ('thresholds', models.JSONField(default=tracker.budgets.models.default_thresholds)),
                ('pause_timeout_s', models.IntegerField(default=600)),
                ('created_at', models.DateTimeField(auto_now_add=True)),
                ('project', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='budgets', to='accounts.project')),
            ],
        ),
        migrations.CreateModel(
            name='Approval',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('start_us', models.BigIntegerField()),
                ('agent', models.TextField(blank=True)),
                ('user', models.TextField(blank=True)),
                ('trace_id', models.CharField(blank=True, max_length=32)),
                ('call_agent', models.TextField()),
                ('call_trace_id', models.CharField(max_length=32)),
                ('call_name', models.TextField()),
                ('limit', models.BigIntegerField()),
                ('spent', models.BigIntegerField()),
                ('needed', models.BigIntegerField()),
                ('created_us', models.BigIntegerField()),
                ('expires_us', models.BigIntegerField()),
                ('status', models.CharField(choices=[('pending', 'Pending'), ('granted', 'Granted'), ('denied', 'Denied'), ('expired', 'Expired'), ('withdrawn', 'Withdrawn')], default='pending', max_length=10)),
                ('granted', models.BigIntegerField(default=0)),
                ('decided_by', models.TextField(blank=True)),
                ('decided_us', models.BigIntegerField(null=True)),
                ('project', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='approvals', to='accounts.project')),
                ('budget', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='approvals', to='budgets.budget')),
            ],
            options={
                'indexes': [models.Index(models.F('budget'), models.F('start_us'), models.F('agent'), models.F('user'), models.F('trace_id'), name='approval_by_share'), models.Index(models.F('expires_us'), condition=models.Q(('status', 'pending')), name='approval_pending')],
            },
        ),
        migrations.CreateModel(
            name='Counter',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('model_calls', models.BigIntegerField(default=0)),
                ('input_tokens', models.BigIntegerField(default=0)),
                ('cache_read_tokens', models.BigIntegerField(default=0)),
                ('cache_write_tokens', models.BigIntegerField(default=0)),
                ('output_tokens', models.BigIntegerField(default=0)),
                ('tool_calls', models.BigIntegerField(default=0)),
                ('tool_failures', models.BigIntegerField(default=0)),
                ('unpriced_calls', models.BigIntegerField(default=0)),
                ('estimated_calls', models.BigIntegerField(default=0)),
                ('unenforced_calls', models.BigIntegerField(default=0)),
                ('cost_nanos', models.BigIntegerField(default=0)),
                ('cache_saved_nanos', models.BigIntegerField(default=0)),
                ('definition_nanos', models.BigIntegerField(default=0)),
                ('start_us', models.BigIntegerField()),
                ('agent', models.TextField(blank=True)),
                ('user', models.TextField(blank=True)),
                ('unreviewed', models.BigIntegerField(default=0)),
                ('budget', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='counters', to='budgets.budget')),
            ],
            options={
                'indexes': [models.Index(models.F('id'), condition=models.Q(('unreviewed__gt', 0)), name='counter_unreviewed')],
                'constraints': [models.UniqueConstraint(fields=('budget', 'start_us', 'agent', 'user'), name='one_counter')],
            },
        ),
        migrations.CreateModel(
            name='Hold',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('trace_id', models.CharField(max_length=32)),
                ('span_id', models.CharField(max_length=16)),
                ('agent', models.TextField()),
                ('user', models.TextField(blank=True)),
                ('cost_nanos', models.BigIntegerField()),
                ('tokens', models.BigIntegerField()),
                ('billed_us', models.BigIntegerField()),
                ('expires_us', models.BigIntegerField()),
                ('ttl_us', models.BigIntegerField()),
                ('step_json', models.TextField()),
                ('project', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.CASCADE, to='accounts.project')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('project', 'trace_id', 'span_id'), name='one_hold')],
            },
        ),
        migrations.CreateModel(
            name='StoppedRun',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('trace_id', models.CharField(max_length=32)),
                ('stopped_by', models.TextField()),
                ('stopped_us', models.BigIntegerField()),
                ('project', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='stopped_runs', to='accounts.project')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('project', 'trace_id'), name='one_stop')],
            },
        ),
    ]
